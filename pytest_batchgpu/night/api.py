"""``batchgpu run`` as a function."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import place
from pytest_batchgpu.night.job import run_job
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.night.status import Status
from pytest_batchgpu.settings.writing import assignment

PathLike = str | os.PathLike[str]


def run_batch(
    input: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    rehearsal: PathLike | None = None,
    state: PathLike | None = None,
    url: str | Sequence[str] | None = None,
    model: str | None = None,
    engine: str | None = None,
    batch_size: int | None = None,
    until: str | None = None,
    retry_failed: bool = False,
    redo: PathLike | None = None,
    dry_run: bool = False,
    attempts: int = JobOptions.attempts,
    grace: float = JobOptions.grace,
    patience: float = JobOptions.patience,
) -> Status:
    """Run a job, or resume it, and return what ``batchgpu status --json`` shows.

    The arguments are the command's options, and ``settings`` has the keys of ``--set``. Where the
    command would refuse to start, this raises BatchGpuError. Any other end is in ``exit_status``.
    """
    if attempts < 1 or (batch_size is not None and batch_size < 1):
        raise InputError("batch_size and attempts have to be 1 or more.")
    options = JobOptions(
        input=os.fspath(input),
        output=place(os.fspath(output)),
        config=_path(config),
        assignments=[assignment(key, value) for key, value in (settings or {}).items()],
        rehearsal=_path(rehearsal),
        state=_path(state),
        url=[url] if isinstance(url, str) else url,
        model=model,
        engine=engine,
        batch_size=batch_size,
        until=until,
        retry_failed=retry_failed,
        redo=None if redo is None else os.fspath(redo),
        dry_run=dry_run,
        attempts=attempts,
        grace=grace,
        patience=patience,
    )
    if not _has_a_running_loop():
        return run_job(options)
    with ThreadPoolExecutor(1) as thread:  # As in a notebook. The job needs a loop of its own.
        return thread.submit(run_job, options).result()


def _path(name: PathLike | None) -> Path | None:
    return None if name is None else Path(name)


def _has_a_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
