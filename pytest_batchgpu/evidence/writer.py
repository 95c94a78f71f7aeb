"""Writes the run folder as the run goes."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path

import filelock
import msgspec
from msgspec import structs

from pytest_batchgpu.errors import InputError, saving
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.samples import Sample
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.steps import Transcript
from pytest_batchgpu.evidence.upgrade import FIRST_REPORT
from pytest_batchgpu.files.durable import write_all, write_atomically

HOME = ".batchgpu"
"""Where a run makes a folder of its own, unless ``out`` names one."""
LATEST = "latest"
_REPORTS = ("report.json", "report.html", "summary.md")
_OURS = (
    *_REPORTS, "baseline.json", "records.jsonl", "samples.jsonl", "baseline.probe.json",
    "requests.jsonl", "engine-*.log", "job-*.log", FIRST_REPORT, "run.json",
)  # fmt: skip
_LOCK = ".batchgpu.lock"
_encode = msgspec.json.Encoder().encode


class RunWriter:
    def __init__(self, run: Run, session: SessionRecord, home: Path) -> None:
        """Take the folder that the ``out`` setting names, or else make a new one in ``home``."""
        self._run = run
        self._session = session
        out = run.settings.out
        baseline = run.settings.baseline
        if out and baseline:
            _refuse_to_overwrite(Path(baseline), Path(out))
        try:
            self.folder = Path(out).absolute() if out else _new_folder(home)
            self._lock = claim_folder(self.folder, _holds_a_run, "run", "--gpu-out")
            for pattern in _OURS:
                for stale in self.folder.glob(pattern):
                    stale.unlink()
            # Unbuffered, so that each line outlives even SIGKILL.
            self._records = (self.folder / "records.jsonl").open("wb", buffering=0)
            self._samples = (self.folder / "samples.jsonl").open("wb", buffering=0)
        except OSError as error:
            raise InputError(
                f"Cannot write to {out or home}: {error.strerror}. Pass another --gpu-out."
            ) from None

    def record(self, line: Transcript) -> None:
        _append(self._records, line)

    def sample(self, sample: Sample) -> None:
        _append(self._samples, sample)

    def save(self) -> None:
        """Write run.json. Records are synced first, so it never refers to any that were lost."""
        with saving(self._records.name):
            os.fsync(self._records.fileno())
        stages = [
            structs.replace(stage, steps=[structs.replace(s, outcomes=[]) for s in stage.steps])
            for stage in self._run.stages
        ]
        evidence = msgspec.to_builtins(structs.replace(self._run, stages=stages))
        document = evidence | msgspec.to_builtins(self._session)
        write_atomically(self.folder / "run.json", _encode(document))

    def close(self) -> None:
        self._records.close()
        self._samples.close()
        self._lock.release()


def mark_as_superseded(folder: Path) -> None:
    """Remove the reports of the run in a folder, and keep it from ever being judged a pass."""
    if not _holds_a_run(folder):
        return
    with filelock.FileLock(folder / _LOCK, timeout=0):  # Its Timeout is an OSError.
        for name in _REPORTS:
            (folder / name).unlink(missing_ok=True)
        document = msgspec.json.decode((folder / "run.json").read_bytes())
        document["failure"] = "A later run was started for this folder, and was refused or stopped."
        write_atomically(folder / "run.json", _encode(document))


def _append(file: io.FileIO, value: object) -> None:
    with saving(file.name):
        write_all(file.fileno(), _encode(value) + b"\n")


def claim_folder(
    folder: Path, is_ours: Callable[[Path], bool], owner: str, option: str
) -> filelock.BaseFileLock:
    """Create and lock the folder of a run or a search. It has to be empty, or an earlier one's."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(path.name != _LOCK for path in folder.iterdir()) and not is_ours(folder):
        raise InputError(
            f"{folder} has files that are not a {owner}'s. Pass a new or empty folder as {option}."
        )
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another {owner} is writing to {folder}. Pass another {option}."
        ) from None
    return lock


def _refuse_to_overwrite(baseline: Path, folder: Path) -> None:
    if baseline.resolve() in (folder.resolve(), folder.resolve() / "baseline.json"):
        raise InputError(f"{folder} holds this run's baseline. Pass another --gpu-out.")


def _holds_a_run(folder: Path) -> bool:
    try:
        return isinstance(msgspec.json.decode((folder / "run.json").read_bytes(), type=Run), Run)
    except (OSError, ValueError):
        return False


def _new_folder(home: Path) -> Path:
    home.mkdir(exist_ok=True)
    (home / ".gitignore").write_text("*\n")
    folder = home / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder.mkdir()
    with contextlib.suppress(OSError):  # The link is a convenience, and some disks have none.
        (home / LATEST).unlink(missing_ok=True)
        (home / LATEST).symlink_to(folder.name)
    return folder
