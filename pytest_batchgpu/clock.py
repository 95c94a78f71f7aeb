"""Times of day as people write them, and when they next come round."""

import contextlib
import re
from datetime import UTC, datetime, time, timedelta, tzinfo

_FORMATS = ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p", "%H:%M%z", "%H:%M:%S%z")


def time_of_day(text: str) -> time:
    """Read "22:00", "24:00", "10:30pm" or "05:30+02:00". Raises ValueError."""
    spelled = re.sub(r"^24:(?=00)", "00:", text.replace(" ", "").upper())
    for each in _FORMATS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(spelled, each).timetz()
    raise ValueError(f"no time of day in {text!r}")


def next_moment(text: str, after: datetime, zone: tzinfo | None) -> datetime:
    """Read a date and time, or a time of day at its first occurrence ``after``, into UTC.

    One without an offset is in ``zone``, or in local time if that is None. Raises ValueError.
    """
    if re.match(r"\d{4}-?\d\d-?\d\d", text):
        given = datetime.fromisoformat(text)
        return given.replace(tzinfo=given.tzinfo or zone).astimezone(UTC)
    clock = time_of_day(text)
    zone = clock.tzinfo or zone
    days = (after.astimezone(zone).date() + timedelta(days=ahead) for ahead in (0, 1, 2))
    moments = (datetime.combine(day, clock, zone).astimezone(UTC) for day in days)
    return next(moment for moment in moments if moment > after)
