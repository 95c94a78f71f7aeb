"""Durations, sizes and shares, as people write them and as reports show them."""

import contextlib
import math
import re

import pytimeparse2

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MISREAD = re.compile(r"^[-+]|^[^:]*:[^:]*$|\.\d*\.|(?<!\d)\.(?!\d)")
"""What pytimeparse2 would guess at: a sign, "1:30" (hours or minutes?), and a stray point."""


def parse_duration(text: str) -> float:
    """Return the seconds in "90", "90s", "1h 30m", "2.5 minutes", "01:30:00" or "PT1H30M"."""
    spelled = text.strip().lower().removeprefix("pt")
    with contextlib.suppress(ValueError, OverflowError):
        if not _MISREAD.search(spelled):
            return float(pytimeparse2.parse(spelled, raise_exception=True))
    raise ValueError('write a duration such as "90s", "5m", "1h30m" or "01:30:00"')


def parse_size(text: str) -> int:
    """Bytes in "512", "80 GB" or "24GiB". A bare "24G" is binary, as in Slurm and Docker."""
    size = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(ib?|b)?|b|bytes?)?", text.strip().lower())
    if not size:
        raise ValueError('write a size such as "500MB" or "24GiB"')
    base = 1000 if size[3] == "b" else 1024
    power = "kmgt".index(size[2]) + 1 if size[2] else 0
    return round(float(size[1]) * math.pow(base, power))


def parse_count(text: str) -> int:
    """The whole number in "5000" or "5,000"."""
    if not re.fullmatch(r"\d{1,15}|\d{1,3}(?:,\d{3}){1,4}", text.strip()):
        raise ValueError("write a whole number, such as 5000")
    return int(text.replace(",", ""))


def parse_share(text: str) -> float:
    """The fraction in "85%" or "0.85"."""
    share = re.fullmatch(rf"{_NUMBER}\s*(%?)", text.strip())
    if not share:
        raise ValueError('write a share such as 0.85 or "85%"')
    return float(share[1]) / (100 if share[2] else 1)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    if math.isinf(seconds):
        return "infinite"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.2f} h"


def size(count: float | None) -> str:
    if count is None:
        return "n/a"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def share(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def points(fraction: float) -> str:
    """Show a bound on a difference of two shares."""
    return at_most(fraction).replace("%", " points")


def at_most(fraction: float) -> str:
    """Show a bound on a share. It is rounded up, so it stays a bound."""
    return f"{math.ceil(fraction * 1000 - 1e-9) / 10:.1f}%"


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
