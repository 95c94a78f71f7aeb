"""A saved run's settings, with limits from what it measured. Without a run, the defaults."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomlkit

from pytest_batchgpu.checks.proposals import propose_limits
from pytest_batchgpu.engines.table import ENGINES
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.reader import read_baseline, read_run
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.settings.engine_names import DEFAULT_ENGINE
from pytest_batchgpu.settings.paths import make_portable
from pytest_batchgpu.settings.schema import DEFAULT_STAGES
from pytest_batchgpu.settings.writing import redacted_lines

_USUAL_STAGES = 3
_NO_ENGINE = f"""\
# With none of these set, the run picks vLLM and a model that fits the GPU.
# model = "Qwen/Qwen2.5-7B-Instruct"
# engine = "{DEFAULT_ENGINE}"                        # one of {", ".join(ENGINES)}
# url = "http://127.0.0.1:8000/v1"       # or a server that is already running
# dataset = "gsm8k"                      # or your own file"""
_NO_LIMITS = """\
# Give `batchgpu init` a saved run, and it proposes these from what was measured.
# min_accuracy = 0.85
# max_p99 = "90s\""""
_JOB = """\
# Your own job, for the resume gate. Without one, the gate tests `batchgpu run`.
# [job]
# command = "python nightly.py --in {input} --out {output} --base-url {url}\""""


def settings_from(saved: Path | None, folder: Path) -> tuple[str, int]:
    """Return a settings file to be saved in ``folder``, and the stage to run it through."""
    run = read_run(saved) if saved else None
    if saved and (why := read_baseline(saved).unusable):
        raise InputError(f"Cannot take limits from {saved}: it {why}. Use a whole run.")
    return "\n\n".join(_blocks(run, folder)), run.through if run else _USUAL_STAGES


def _blocks(run: Run | None, folder: Path) -> Iterator[str]:
    settings = msgspec.to_builtins(run.settings) if run else {}
    for key in ("out", "baseline"):  # They belong to one run.
        settings.pop(key, None)
    make_portable(settings, folder)
    stages = settings.pop("stage", msgspec.to_builtins(DEFAULT_STAGES))
    limits = tomlkit.table()
    limits.update(settings.pop("gates", {}))
    for setting, limit, why in propose_limits(run) if run else ():
        limits[setting] = tomlkit.item(limit).comment(why)

    yield "\n".join(redacted_lines(key, value) for key, value in settings.items()) or _NO_ENGINE
    yield tomlkit.dumps({"stage": list(stages)}).strip()
    yield tomlkit.dumps({"gates": limits}).strip() + ("" if limits else f"\n{_NO_LIMITS}")
    if "job" not in settings:
        yield _JOB
