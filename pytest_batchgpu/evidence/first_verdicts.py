"""The verdicts that an earlier version gave a run. They stand, as its evidence fits its rules.

Its stages could not gather what today's rules would ask for.
"""

import contextlib
from pathlib import Path

import msgspec

from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.files.atomic import write_atomically

FIRST_REPORT = "report.first.json"
_GATHERS_SINCE = 5


class _Report(msgspec.Struct):
    gates: list[Verdict]
    overrides: list[str] = []


def read_first_verdicts(folder: Path, run: Run) -> list[Verdict]:
    """Return none for a newer run, or if its report is gone or was made with other limits."""
    for name in (FIRST_REPORT, "report.json") if run.evidence_version < _GATHERS_SINCE else ():
        with contextlib.suppress(OSError, ValueError):
            report = msgspec.json.decode((folder / name).read_bytes(), type=_Report)
            return [] if report.overrides else report.gates
    return []


def keep_first_verdicts(folder: Path, verdicts: list[Verdict]) -> None:
    """Call this before report.json is written again."""
    if verdicts and not (folder / FIRST_REPORT).exists():
        write_atomically(folder / FIRST_REPORT, msgspec.json.encode(_Report(verdicts)))
