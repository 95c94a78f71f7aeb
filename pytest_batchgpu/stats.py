"""The statistics behind the gates."""

import bisect
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist


def percentile(values: Iterable[float], percent: float) -> float:
    """Return the nearest-rank percentile. Interpolation would turn infinite values into NaN."""
    ordered = sorted(values)
    return float(ordered[max(0, math.ceil(len(ordered) * percent / 100 - 1e-9) - 1)])


def percentile_floor(values: Sequence[float], percent: float, risk: float = 0.01) -> float:
    """A value that the true percentile is below with a chance of at most ``risk``."""
    n = len(values)
    ranks = range(1, n + 1)
    safe = bisect.bisect_left(ranks, True, key=lambda k: at_least(k, n, percent / 100) < 1 - risk)
    return sorted(values)[safe - 1] if safe else 0.0


def wilson(successes: float, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    total = trials + z * z
    return max(0.0, (centre - spread) / total), min(1.0, (centre + spread) / total)


def at_least(k: int, n: int, p: float) -> float:
    """The binomial chance of ``k`` or more successes in ``n`` trials."""
    if k <= 0 or k > n or p <= 0 or p >= 1:
        return float(k <= 0 or (k <= n and p >= 1))
    if k <= n * p:  # Always sum the short tail, whose terms shrink.
        return 1 - at_least(n - k + 1, n, 1 - p)
    total = 0.0
    term = _exactly(k, n, p)
    while k <= n and term > total * 1e-17:
        total += term
        term *= (n - k) / (k + 1) * p / (1 - p)
        k += 1
    return total


def _exactly(k: int, n: int, p: float) -> float:
    return math.exp(_ways(n, k) + k * math.log(p) + (n - k) * math.log1p(-p))


def fisher(good: int, total: int, others_good: int, others_total: int) -> float:
    """The exact one-sided chance that a group gets so few of the good answers by chance."""
    all_good = good + others_good
    everything = total + others_total
    return sum(
        math.exp(
            _ways(all_good, k) + _ways(everything - all_good, total - k) - _ways(everything, total)
        )
        for k in range(max(0, total - (everything - all_good)), good + 1)
    )


def _ways(n: int, k: int) -> float:
    """The logarithm of n choose k."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def finite(value: float) -> float | None:
    """Return None in place of infinity, which JSON cannot hold."""
    return value if math.isfinite(value) else None
