"""batchgpu tune"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.writer import claim_folder
from pytest_batchgpu.files.durable import write_atomically
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.machine.own_process import sigterm_as_interrupt
from pytest_batchgpu.settings.sources import load_settings
from pytest_batchgpu.settings.writing import as_toml
from pytest_batchgpu.text import escape_controls
from pytest_batchgpu.tune.reports import render_markdown, terminal_lines, write_html
from pytest_batchgpu.tune.result import SearchResult
from pytest_batchgpu.tune.runs import Runs
from pytest_batchgpu.tune.search import Search
from pytest_batchgpu.tune.setup import Setup

_RESULT = "tune.json"
_BEST = "best.toml"


def main(*, config: Path | None, out: Path, assignments: Sequence[str]) -> int:
    if config and config.resolve().parent == out.resolve():
        raise InputError(f"A search would overwrite the settings in {out}. Pass another --out.")
    settings = load_settings(config, {}, assignments, search_from=Path.cwd())
    setup = Setup(settings, Nvml().info)

    def save(result: SearchResult) -> None:
        write_atomically(out / _RESULT, msgspec.json.format(msgspec.json.encode(result)) + b"\n")

    with contextlib.ExitStack() as stack:
        stack.callback(claim_folder(out, _holds_a_search, "search", "--out").release)
        stack.enter_context(sigterm_as_interrupt())
        search = Search(setup, Runs(setup, out, _say), save)
        save(search.result)
        for name in (_BEST, "summary.md", "report.html"):
            (out / name).unlink(missing_ok=True)
        search.run()
        result = search.result
        lines = [f"Report: {out / 'report.html'}"]
        if best := search.best:
            write_atomically(out / _BEST, as_toml(best, out))
            lines.append(f"Settings: {out / _BEST}")
        write_atomically(out / "summary.md", render_markdown(result))
        write_html(out / "report.html", result)
        save(result)
    print(
        escape_controls("\n".join([*terminal_lines(result), *lines, f"batchgpu: {result.reason}"]))
    )
    return 0 if search.has_a_reference else 1


def _holds_a_search(folder: Path) -> bool:
    return (folder / _RESULT).exists()


def _say(message: str) -> None:
    print(escape_controls(f"batchgpu: {message}"), file=sys.stderr, flush=True)
