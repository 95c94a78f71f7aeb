"""Places a ``[window]`` table on the calendar, across midnight and clock changes."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from pytest_batchgpu.clock import next_moment, time_of_day
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.units import parse_duration, parse_share

_DAY = timedelta(days=1)
_MISSED_BY = timedelta(hours=3)
"""A cutoff this soon after the window is taken to be late, not a day early."""


@dataclass(frozen=True)
class Night:
    """One occurrence of the window."""

    length_s: float
    input_at_s: float
    """When the input is ready, from the window's start."""
    opens: datetime | None
    """In UTC, where adding seconds ignores clock changes. None if only a duration is known."""
    zone: tzinfo

    def clock(self, seconds: float) -> datetime | None:
        return self.opens and (self.opens + timedelta(seconds=seconds)).astimezone(self.zone)


def night_of(window: Window, now: datetime) -> Night:
    """The window on its ``date``, or else the next one to open."""
    zone = _zone(window.timezone)
    if window.start is None:
        return Night(window.duration or 0, _cutoff(window, None, 0, zone), None, zone)
    if window.date:
        now = datetime.combine(_date(window.date), time(), zone) - timedelta(microseconds=1)
    opens = _next("start", window.start, now, zone)
    length = window.duration or (_next("end", str(window.end), opens, zone) - opens).total_seconds()
    if length <= 0:
        raise InputError("window.end is not after window.start. Correct one of them.")
    return Night(length, _cutoff(window, opens, length, zone), opens, zone)


def shortest_night(window: Window, first: Night) -> Night:
    """Return the shortest night of a daily window, in the year from ``first``."""
    if first.opens is None or window.date:
        return first
    nights = (night_of(window, first.opens + days * _DAY - _DAY / 2) for days in range(366))
    return min(nights, key=lambda night: night.length_s)


def is_staffed(window: Window, moment: datetime | None) -> bool:
    if window.staffed_hours is None or window.staffed_hours == "always":
        return window.staffed_hours is not None
    shifts = [_shift(text) for text in window.staffed_hours.split(",")]
    now = moment.time() if moment else None
    return now is not None and any(
        start <= now < end if start < end else now >= start or now < end for start, end in shifts
    )


def acceptable_remainder(window: Window, records: int) -> float:
    if isinstance(window.max_remainder, int):
        return window.max_remainder
    try:
        if window.max_remainder.strip().endswith("%") and parse_share(window.max_remainder) < 1:
            return parse_share(window.max_remainder) * records
    except ValueError:
        pass
    raise InputError(
        'window.max_remainder is wrong. Write a number of records, or a share as "2%".'
    )


def window_conflicts(window: Window) -> Iterator[str]:
    if (window.duration is None) == (window.end is None) or (window.end and not window.start):
        yield "[window] needs start and end, or a duration. Give one of the two."
    if window.records is None and window.input is None:
        yield "[window] needs the size of the batch. Set window.records or window.input."
    if window.start and not window.timezone:
        yield 'window.start needs window.timezone, such as "Europe/Berlin" or "UTC".'
    if window.staffed_hours not in (None, "always") and not window.start:
        yield 'window.staffed_hours needs window.start, unless it is "always".'
    night_of(window, datetime.now(UTC))
    is_staffed(window, None)
    acceptable_remainder(window, 1)


def _zone(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise InputError(f'There is no timezone {name!r}. Write it like "Europe/Berlin".') from None


def _next(key: str, text: str, after: datetime, zone: tzinfo) -> datetime:
    """Return a date and time as it is, or a time of day at its first occurrence ``after``."""
    if not re.match(r"\d{4}-\d\d-\d\d[T ]", text):
        _time(key, text)
    try:
        return next_moment(text, after, zone)
    except ValueError:
        raise InputError(f"window.{key} is wrong. Write it like 2027-01-31T22:00.") from None


def _cutoff(window: Window, opens: datetime | None, length_s: float, zone: tzinfo) -> float:
    text = window.input_cutoff
    if text is None:
        return 0.0
    if text[:1] in ("+", "-"):
        try:
            return parse_duration(text[1:]) * (-1 if text[0] == "-" else 1)
        except ValueError as error:
            raise InputError(f"window.input_cutoff is wrong: {error}.") from None
    if opens is None:
        raise InputError('Without window.start, write window.input_cutoff as an offset: "+30m".')
    slack = min(_MISSED_BY, max(timedelta(), (_DAY - timedelta(seconds=length_s)) / 2))
    latest = opens + min(_DAY - timedelta(seconds=1), timedelta(seconds=length_s) + slack)
    return (_next("input_cutoff", text, latest - _DAY, zone) - opens).total_seconds()


def _time(key: str, text: str) -> time:
    with contextlib.suppress(ValueError):
        if (clock := time_of_day(text)).tzinfo is None:  # "22:00-06:00" is a range, not an offset.
            return clock
    raise InputError(f'window.{key} has no time of day in {text!r}. Write it like "22:00".')


def _date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise InputError("window.date is wrong. Write it like 2027-03-27.") from None


def _shift(text: str) -> tuple[time, time]:
    start, _, end = text.replace("\N{EN DASH}", "-").partition("-")
    return _time("staffed_hours", start), _time("staffed_hours", end)
