"""Reads the moment at which a job has to stop."""

import contextlib
from datetime import datetime, timedelta

from pytest_batchgpu import units
from pytest_batchgpu.clock import next_moment
from pytest_batchgpu.errors import InputError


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
