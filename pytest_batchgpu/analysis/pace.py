"""How long a record holds its place in a full engine.

With B records always in flight, a batch takes the sum of these times divided by B (Little's law).
That needs latencies from a full engine: in the drain, records run faster than they will all night.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_batchgpu.analysis.trend import Trend, find_trend, steepest_possible
from pytest_batchgpu.evidence.steps import Outcome, Step

Floats = NDArray[np.float64]
_PER_BIN = 15
_MAX_BINS = _MAX_BLOCKS = 8
_LEAST_STEADY = 20


@dataclass(frozen=True)
class MeasuredPace:
    lengths: Floats
    """The lengths of the prompts that it was measured on."""
    knots: Floats
    seconds: Floats
    """The mean time at each of ``knots``, which are prompt lengths."""
    errors: Floats
    """The standard error of each."""
    scatter: Floats
    """Each record's time over the mean for its length."""
    between_block_error: float
    """The relative standard error of the mean time, estimated from blocks of records."""
    degrees_of_freedom: int
    steady: bool
    failure_rate: float
    blocks: int
    drain_s: float | None
    """How much longer the step took than an even split of its records. None unless it is steady."""
    trend: Trend | None
    """If there is one, ``seconds`` are the times in the middle of the measured records."""
    may_be_slowing: bool
    """There is a trend, or a hint of one."""
    steepest_trend: float
    """The largest ``Trend.per_record`` that the measurement does not rule out."""

    def at(self, lengths: Floats, seconds: Floats | None = None) -> Floats:
        """Return the mean time at each length. Past the last knot, a clear rise is continued."""
        values = self.seconds if seconds is None else seconds
        slope = 0.0
        if len(self.knots) > 1 and self.seconds[-1] - self.seconds[-2] > 2 * self.errors[-2:].sum():
            slope = (values[-1] - values[-2]) / (self.knots[-1] - self.knots[-2])
        beyond = slope * np.maximum(0, lengths - self.knots[-1])
        return np.asarray(np.interp(lengths, self.knots, values) + beyond)

    def relative_error(self, lengths: Floats) -> float:
        """Return the relative standard error of the mean time of records of these lengths."""
        weights = np.array([self.at(lengths, unit).mean() for unit in np.eye(len(self.knots))])
        sampling = math.hypot(*(weights * self.errors)) / self.at(lengths).mean()
        return max(float(sampling), self.between_block_error)


def measure_pace(step: Step, *, waves: bool) -> MeasuredPace:
    outcomes = sorted(step.outcomes, key=lambda outcome: outcome.started_s)
    sample, scale, steady = (_waves if waves else _continuous)(outcomes, step.batch_size)
    sample = [outcome for outcome in sample if outcome.error is None] or step.answered
    lengths = np.array([outcome.prompt_chars for outcome in sample], float)
    times = scale * np.maximum(1e-6, [outcome.wait_s for outcome in sample])

    span_s = max(outcome.ended_s for outcome in outcomes) - outcomes[0].started_s
    even_s = len(outcomes) * float(times.mean()) / step.batch_size
    drain_s = span_s - even_s if steady and not (waves or step.failed) else None

    bins = _bins(lengths)
    means = np.array([times[members].mean() for members in bins])
    scatter = _over_their_bins_mean(times, bins)
    # Records that run together have correlated latencies, so estimate the error from blocks.
    blocks = min(_MAX_BLOCKS, len(sample) // step.batch_size)
    block_means = np.array([block.mean() for block in np.array_split(scatter, max(1, blocks))])
    between_block_error = float(block_means.std(ddof=1) / math.sqrt(blocks)) if blocks > 1 else 0.0
    late = scatter[-max(1, len(sample) // 3) :].mean()
    # A bin that drew long answers by chance has a high mean of both, and the two cancel.
    written = np.maximum(1.0, [outcome.output_length for outcome in sample])
    found = find_trend(scatter, step.batch_size, _over_their_bins_mean(written, bins))
    if trend := found if found and found.is_sure else None:
        between_block_error = trend.residual_error
    elif blocks > 2 and late > 1 + 2.5 * between_block_error:  # It slowed down, and stayed so.
        means *= late
    return MeasuredPace(
        lengths=lengths,
        knots=np.array([lengths[members].mean() for members in bins]),
        seconds=means,
        errors=np.array([_standard_error(times[members]) for members in bins]),
        scatter=scatter,
        between_block_error=between_block_error,
        degrees_of_freedom=max(3, blocks - 1 if blocks > 1 else len(sample) - len(bins)),
        steady=steady,
        failure_rate=len(step.failed) / len(outcomes),
        blocks=blocks,
        drain_s=drain_s,
        trend=trend,
        may_be_slowing=found is not None,
        steepest_trend=steepest_possible(scatter, step.batch_size),
    )


def _continuous(outcomes: list[Outcome], batch_size: int) -> tuple[list[Outcome], float, bool]:
    """The records to measure on, a factor for their latencies, and whether that is steady state."""
    drain_from = outcomes[-1].started_s
    # Cut by start, not by end, or the long records would be the ones left out.
    full = next(n for n, outcome in enumerate(outcomes) if outcome.ended_s >= drain_from)
    if full - batch_size >= max(batch_size, _LEAST_STEADY):
        return outcomes[batch_size:full], 1.0, True
    answered = [outcome for outcome in outcomes if outcome.error is None]
    early = [outcome for outcome in answered if outcome.ended_s <= drain_from]
    if len(early) < 3:
        return outcomes, 1.0, False
    # The step has no steady state. Estimate every record's time from those before the drain.
    sizes, early_sizes = (
        np.array([o.output_length for o in each], float) for each in (answered, early)
    )
    early_times = np.array([outcome.wait_s for outcome in early])
    spread = early_sizes.var()
    slope = np.cov(early_sizes, early_times, bias=True)[0, 1] / spread if spread else 0.0
    slope = np.clip(slope, 0, early_times.mean() / max(1, early_sizes.mean()))
    expected = early_times.mean() + slope * (sizes.mean() - early_sizes.mean())
    return outcomes, max(1.0, float(expected / np.mean([o.wait_s for o in answered]))), False


def _waves(outcomes: list[Outcome], batch_size: int) -> tuple[list[Outcome], float, bool]:
    """As ``_continuous``, for waves: a record holds its place until its whole wave has ended."""
    whole = outcomes[: max(1, len(outcomes) // batch_size) * batch_size]
    span = max(outcome.ended_s for outcome in whole) - whole[0].started_s
    busy = sum(outcome.ended_s - outcome.started_s for outcome in whole)
    return whole, span * batch_size / max(busy, 1e-6), len(whole) >= 3 * batch_size


def _bins(lengths: Floats) -> list[NDArray[np.intp]]:
    """Group records by length. A bin ends where lengths double, so rare long ones get theirs."""
    order = np.argsort(lengths, kind="stable")
    ordered = lengths[order]
    size = max(_PER_BIN, len(lengths) // _MAX_BINS)
    cuts = [0]
    for index in range(1, len(order)):
        start = ordered[cuts[-1]]
        filled = min(index - cuts[-1], len(order) - index) >= size and ordered[index] > 1.2 * start
        if ordered[index] > ordered[index - 1] and (filled or ordered[index] > 2 * start):
            cuts.append(index)
    return np.split(order, cuts[1:])


def _over_their_bins_mean(values: Floats, bins: list[NDArray[np.intp]]) -> Floats:
    relative = values.copy()
    for members in bins:
        relative[members] /= values[members].mean()
    return relative


def _standard_error(values: Floats) -> float:
    """Return the standard error of the mean. A single value is given an error of half itself."""
    return float(values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else values[0] / 2)
