"""The options of a job, as the command and ``run_batch`` give them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from pytest_batchgpu import units
from pytest_batchgpu.clock import next_moment
from pytest_batchgpu.errors import InputError

REDO_ALL = "all"
REDO_CUT_OFF = "cut-off"
HOW_TO_START_ANEW = "pass --redo all to do every row again, or pass a new --output"


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    input: str
    output: Path
    config: Path | None = None
    assignments: Sequence[str] = ()
    """Settings, each as KEY=VALUE."""
    rehearsal: Path | None = None
    state: Path | None = None
    url: Sequence[str] | None = None
    model: str | None = None
    engine: str | None = None
    batch_size: int | None = None
    until: str | None = None
    retry_failed: bool = False
    redo: str | None = None
    dry_run: bool = False
    attempts: int = 5
    grace: float = 20.0
    patience: float = 300.0


def parse_until(text: str, now: datetime) -> datetime:
    """Read a duration from now, a time of day, or a date and time. The default zone is local."""
    with contextlib.suppress(ValueError, OverflowError):
        if ":" not in text:
            return now + timedelta(seconds=units.parse_duration(text))
    try:
        return next_moment(text, now, None)
    except ValueError:
        raise InputError(
            f"Cannot read --until {text}. Write 05:30, 2027-01-31T05:30 or 2h."
        ) from None
