"""What a random sample of a table shows about its bad rows.

Each bad row is caught with the same chance: that of being in the sample, times that of being
noticed there. So the number that are caught is binomial, whatever the size of the table.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_batchgpu.stats import at_least, wilson

LEAST_SHARE = 0.005
"""A large job needs less for its bound. With this much, it finds a fault while there is time."""
ROWS_A_CANARY = 100
_RISK = 0.05
_STEPS = 10**6
_RUN_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_MISSED_END = 0.001


def most_missed(caught: int, chance: float, rows: int) -> int:
    """Return the most bad rows that were not caught, at 95% confidence."""
    return bisect.bisect(range(1, rows + 1), False, key=lambda n: _rules_out(n, caught, chance))


@functools.cache
def chance_needed(caught: int, allowed: int) -> float:
    """Return the least chance at which ``most_missed`` is at most ``allowed``."""
    steps = range(_STEPS)
    least = bisect.bisect(steps, False, key=lambda n: _rules_out(allowed + 1, caught, n / _STEPS))
    return least / _STEPS


def rows_allowed(margin: float, rows: int) -> int:
    return math.floor(margin * rows + 1e-9)


def healthy_sample(margin: float, rows: int) -> float:
    """Return how many rows a job checks if it catches none, and its checks miss none."""
    return rows * max(LEAST_SHARE, chance_needed(0, rows_allowed(margin, rows)))


def _rules_out(missed: int, caught: int, chance: float) -> bool:
    # The sample grows with each catch. These shares add up to one, so the risk covers every look.
    risk = _RISK / ((caught + 1) * (caught + 2))
    return 1 - at_least(caught + 1, caught + missed, chance) <= risk


class Stretch(NamedTuple):
    """Checks in a row, from one that was flagged to another."""

    chance: float
    """How often a healthy engine has such a stretch anywhere."""
    first: int
    last: int
    flagged: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1


def worst_stretch(flags: Sequence[bool], healthy_rate: float, planned: float) -> Stretch | None:
    """Find the least likely stretch among the checks so far, of about so many that are planned."""
    places = [place for place, flag in enumerate(flags) if flag]
    looks = max(1, max(planned, len(flags)) * healthy_rate) * len(_RUN_LENGTHS)
    stretches = (
        Stretch(looks * at_least(count - 1, last - first, healthy_rate), first, last, count)
        for count in {*_RUN_LENGTHS, max(2, len(places))}
        for first, last in zip(places, places[count - 1 :], strict=False)
    )
    return min(stretches, default=None)


def reach_of(stretch: Stretch, flags: Sequence[bool]) -> tuple[int | None, int | None]:
    """Return a check on each side that the fault did not reach, or None where there is none."""
    before = reversed(range(stretch.first))
    after = range(stretch.last + 1, len(flags))
    return _past_the_fault(stretch, flags, before), _past_the_fault(stretch, flags, iter(after))


def _past_the_fault(stretch: Stretch, flags: Sequence[bool], places: Iterator[int]) -> int | None:
    """Walk to the end of a run of clean checks that is too long for the fault to hide in."""
    flagged = stretch.flagged
    clean = 0
    for size, place in enumerate(places, stretch.size + 1):
        flagged += flags[place]
        clean = 0 if flags[place] else clean + 1
        least_rate, _ = wilson(flagged, size - clean, 0.99)
        if (1 - min(0.5, least_rate)) ** clean < _MISSED_END:
            return place
    return None
