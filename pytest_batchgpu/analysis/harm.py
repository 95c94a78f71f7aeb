"""The one statistic: a mean of one number for each record, and what the records show about it.

A gambler who bets on each record that the mean is above some value cannot expect to gain unless it
is. So a wealth of 1,000 is a p-value of 0.001, and stays one however often it is looked at (Ville's
inequality). The best stake is not known beforehand, so the money is spread over several.
"""

import bisect
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pytest_batchgpu.stats import at_least

RARE = 0.001
"""The share of a healthy engine's answers that may look corrupt, if no control does."""
_BOUND_RISK = 0.05
_STAKES = 0.95 * 0.6 ** np.arange(12)
"""Each is the share of its wealth that a bet loses on the worst possible record."""
_PURSES = 0.7 ** np.arange(12) / np.sum(0.7 ** np.arange(12))
_STEPS = 10_000


@dataclass(frozen=True)
class Harm:
    counts: Mapping[float, float]
    """How many records have each value. No value is over 1, which is the whole harm."""
    is_paired: bool = False
    """The values are differences from controls, so they go down to -1, and not to 0."""

    @classmethod
    def among(cls, count: float, total: float, records: int | None = None) -> Self:
        """``count`` of ``total`` answers are harmed. Answers to the same record count as one."""
        weight = min(1, records / total) if records and total else 1
        return cls({1: count * weight, 0: (total - count) * weight})

    @classmethod
    def paired(cls, differences: Iterable[tuple[Hashable, float]]) -> Self:
        """Each difference comes with its record's id. Those of one record are averaged."""
        by_record = defaultdict(list)
        for record, difference in differences:
            by_record[record].append(difference)
        return cls(Counter(map(statistics.fmean, by_record.values())), is_paired=True)

    @property
    def records(self) -> int:
        return round(sum(self.counts.values()))

    @property
    def total(self) -> float:
        return sum(value * count for value, count in self.counts.items())

    @property
    def mean(self) -> float:
        return self.total / max(1, self.records)

    @property
    def is_flat(self) -> bool:
        return not any(value and count for value, count in self.counts.items())

    def times(self, factor: float) -> "Harm":
        """Return what so many times the records would give, at the same rates."""
        return Harm({value: count * factor for value, count in self.counts.items()}, self.is_paired)

    def p_value(self, tolerance: float) -> float:
        """Test that the mean is above ``tolerance``. It may be asked again after more records."""
        if self.mean <= tolerance:
            return 1.0
        lowest = -1 if self.is_paired else 0
        if tolerance == lowest:  # Nothing is tolerated, so any harm is proof.
            return 0.0
        return self._against_the_bets(1 / (tolerance - lowest), tolerance)

    def chance(self, tolerance: float) -> float:
        """Return how often chance gives this much harm at a single look, if there is none."""
        if self.mean <= tolerance:
            return 1.0
        if self.is_paired:
            squares = sum((value - tolerance) ** 2 * count for value, count in self.counts.items())
            z = (self.mean - tolerance) * self.records / math.sqrt(squares)
            once = math.erfc(z / math.sqrt(2)) / 2
        else:
            once = at_least(math.floor(self.total + 1e-9), self.records, tolerance)
        return min(once, self.p_value(tolerance))

    def most(self) -> float:
        """Return the upper end of the 95% interval. It may be asked again after more records."""

        def is_ruled_out(step: int) -> bool:
            mean = step / _STEPS
            return mean > self.mean and self._against_the_bets(1 / (mean - 1), mean) <= _BOUND_RISK

        return bisect.bisect(range(_STEPS), False, key=is_ruled_out) / _STEPS

    def _against_the_bets(self, scale: float, mean: float) -> float:
        """Return one over the wealth. A negative ``scale`` bets on values below ``mean``."""
        values = np.fromiter(self.counts.keys(), float)
        counts = np.fromiter(self.counts.values(), float)
        growth = np.log1p(np.outer(_STAKES * scale, values - mean)) @ counts
        return math.exp(-max(0, np.logaddexp.reduce(growth + np.log(_PURSES))))
