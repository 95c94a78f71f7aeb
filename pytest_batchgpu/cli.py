"""The ``batchgpu`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pytest_batchgpu.engines.table import ENGINE_HELP
from pytest_batchgpu.errors import BatchGpuError, InputError, explain
from pytest_batchgpu.files.places import place
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import escape_controls
from pytest_batchgpu.units import parse_duration


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An id must not crash an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else argv
    options: dict[str, Any] = {}
    try:
        options = vars(parser().parse_args(words))
        command = importlib.import_module(f"pytest_batchgpu.commands.{options.pop('command')}")
        return int(command.main(**options))
    except BatchGpuError as error:
        _complain(_in_own_options(str(error), options), words)
        return error.exit_status
    except BrokenPipeError:
        sys.stdout = sys.stderr  # The reader left, as `head` does. Python's last flush would fail.
        return 1
    except OSError as error:
        _complain(explain(error), words)
        return InputError.exit_status
    except KeyboardInterrupt:
        return 130


def _in_own_options(message: str, options: dict[str, Any]) -> str:
    """Code that pytest shares names pytest's options. Name those that this command has instead."""

    def own(found: re.Match[str]) -> str:
        return f"--{found[1]}" if found[1] in options else f"--set {found[1]}=..."

    return re.sub(r"--gpu-(model|engine|url)\b", own, message)


def _complain(message: str, words: Sequence[str]) -> None:
    redact = Redactor(Settings(), *words)
    print(f"batchgpu: {escape_controls(redact(message))}", file=sys.stderr)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="batchgpu", description="Batch jobs, and the runs of pytest --gpu-stage.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=does, description=does)

    def takes_settings(sub: argparse.ArgumentParser, example: str) -> None:
        sub.add_argument(
            "--set",
            dest="assignments",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help=f"such as {example}",
        )

    state_help = "the folder for the job's own files (default: the output's, if that is local)"
    run = command("run", "Run a batch so that any stop is safe. Run it again to resume.")
    add = run.add_argument
    add("--input", required=True, help="requests in OpenAI Batch format, or any dataset")
    add("--output", type=place, required=True, help="a .jsonl, .csv or .parquet file")
    add("--config", type=Path, help="a settings file: requests are then built as in its stages")
    add("--rehearsal", type=Path, metavar="DIR", help="a passed run, by which to verify the rows")
    add("--state", type=Path, metavar="DIR", help=state_help)
    add("--url", action="append", help="a running OpenAI-compatible server; repeat it for replicas")
    add("--model", help="default: the server's only model, or else the input's")
    add("--engine", help=ENGINE_HELP)
    add("--batch-size", type=count, help="records in flight (default: the stages' largest)")
    add(
        "--until",
        metavar="WHEN",
        help="stop taking records then: 05:30, an ISO date and time, or 2h",
    )
    add("--retry-failed", action="store_true", help="try again the records that failed for good")
    add("--redo", metavar="WHICH", help="do finished rows again: cut-off, all, or a file of ids")
    add("--dry-run", action="store_true", help="show what a start would do, and send nothing")
    add(
        "--attempts",
        type=count,
        default=JobOptions.attempts,
        help="tries before a record has failed (default: 5)",
    )
    add(
        "--grace",
        type=duration,
        default=JobOptions.grace,
        help="for records in flight at a stop (default: 20s)",
    )
    add(
        "--patience",
        type=duration,
        default=JobOptions.patience,
        help="stop if nothing finishes for so long (default: 5m)",
    )
    takes_settings(run, "engine_args.max_model_len=4096")

    add = command("status", "Show how a running or finished batchgpu run stands.").add_argument
    add("output", type=place, metavar="OUTPUT", help="the output that the job writes")
    add("--state", type=Path, metavar="DIR", help=state_help)
    add("--json", dest="as_json", action="store_true", help="print it as JSON")

    audit = command("audit", "Reconcile any job's output with its input.")
    add = audit.add_argument
    add(
        "--input",
        dest="source",
        metavar="INPUT",
        type=place,
        required=True,
        help="a file, or a folder of them",
    )
    add("--output", type=place, required=True, help="a file, or a folder of shards")
    add("--errors", type=place, help="OpenAI Batch's separate error file")
    add("--id-field", help="default: custom_id or id")
    add("--answer-field", help="default: found among the columns that the job added")
    add("--config", type=Path, help="a settings file, for its scorer and its limits")
    takes_settings(audit, "gates.max_truncated=20%%")
    add("--json", dest="as_json", action="store_true", help="print every id, as JSON")

    report = command("report", "Judge a saved run again, and rewrite its reports.")
    report.add_argument("folder", type=Path, metavar="DIR")
    takes_settings(report, "gates.max_p99=60s")

    compare = command("compare", "Judge saved runs against the first, and show their trend.")
    compare.add_argument("first", type=Path, metavar="OLD")
    compare.add_argument("newer", type=Path, nargs="+", metavar="NEW")
    takes_settings(compare, "gates.max_throughput_drop=10%%")

    tune = command("tune", "Find the fastest settings whose answers hold. Run it again to resume.")
    tune.add_argument("--config", type=Path, help="settings in TOML (default: [tool.batchgpu])")
    tune.add_argument("--out", type=Path, required=True, metavar="DIR", help="the search's folder")
    takes_settings(tune, "time_budget=2h")

    init = command("init", "Write starting settings, from a data file or from a saved run.")
    add = init.add_argument
    add("source", nargs="?", metavar="FILE|DIR", help="your data, or a run to take limits from")
    add("--url", help="a running OpenAI-compatible server")
    add("--model", help="a model to load, or one of the server's")
    add("--schema", metavar="FILE", help="a JSON Schema that each answer has to fit")
    add("--prompt", metavar="TEMPLATE", help='such as "Summarise: {body}", with columns in braces')
    add("--output", type=Path, default=Path("batchgpu.toml"), help="default: batchgpu.toml")
    takes_settings(init, "data.answer_field=team")
    return top


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def duration(text: str) -> float:
    return parse_duration(text)
