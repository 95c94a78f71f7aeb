"""Measures a step's pace, for the forecast and the tuner: how long a record holds its place.

With B records always in flight, a batch takes the sum of these times divided by B (Little's law).
That needs latencies from a full engine: in the drain, records run faster than they will all night.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_batchgpu.analysis.timeline import seconds_per_record
from pytest_batchgpu.analysis.trend import Trend, find_trend, steepest_possible
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.routes.sketch import Floats

_PER_BIN = 15
_MAX_BINS = _MAX_BLOCKS = 8
_LEAST_STEADY = 20
_UNSTEADY_ERROR = 0.25
BETWEEN_RUNS = 0.015
"""The least by which an engine's pace varies from one run to the next, if its records vary so."""


@dataclass(frozen=True)
class MeasuredPace:
    """The mean latency in a full engine, as a curve over prompt length, with its errors.

    The batch that fills the engine and the drain are left out. The rest is split into blocks of a
    batch or more, whose means give the error and the test for slowing.
    """

    records_per_s: float
    """Of the answered records."""
    error: float
    """The relative standard error of ``records_per_s``, as another run would see it."""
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


def measure_pace(step: Step, *, waves: bool, has_drained: bool = True) -> MeasuredPace:
    """Measure a step that has an answer. One that is still running has no drain to leave out."""
    outcomes = sorted(step.outcomes, key=lambda outcome: outcome.started_s)
    if waves:
        sample, scale, steady = _waves(outcomes, step.batch_size)
    else:
        sample, scale, steady = _continuous(outcomes, step.batch_size, has_drained=has_drained)
    record_s = _record_s(outcomes, len(sample), step.batch_size) if steady and not waves else None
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
    # A bin that drew long answers by chance has a high mean of both, and the two cancel.
    written = np.maximum(1.0, [outcome.output_length for outcome in sample])
    found = find_trend(scatter, step.batch_size, _over_their_bins_mean(written, bins))
    trend = None
    if found and found.is_sure:
        trend = found
        between_block_error = found.residual_error
    elif found and found.has_slowed:  # Take it to stay as slow as it was in the last third.
        means *= max(1, scatter[-(len(sample) // 3) :].mean())

    record_s = record_s or float(times.mean()) / step.batch_size
    # Few blocks cannot show their own scatter, so go by that of the records' lengths.
    by_lengths = max(_spread(lengths), _spread(written)) / math.sqrt(len(sample))
    error = between_block_error if blocks > 2 else by_lengths
    return MeasuredPace(
        records_per_s=len(step.answered) / len(outcomes) / record_s,
        error=math.hypot(error, BETWEEN_RUNS) if steady else _UNSTEADY_ERROR,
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
        may_be_slowing=found is not None and not found.levels_off,
        steepest_trend=steepest_possible(scatter, step.batch_size),
    )


def _continuous(
    outcomes: list[Outcome], batch_size: int, *, has_drained: bool
) -> tuple[list[Outcome], float, bool]:
    """The records to measure on, a factor for their latencies, and whether that is steady state."""
    drain_from = outcomes[-1].started_s
    # Cut by start, not by end, or the long records would be the ones left out.
    in_the_drain = (n for n, outcome in enumerate(outcomes) if outcome.ended_s >= drain_from)
    full = next(in_the_drain) if has_drained else len(outcomes)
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


def _record_s(outcomes: list[Outcome], steady: int, batch_size: int) -> float | None:
    """Go by the number that were really in flight, which a slow harness keeps under the batch size.

    The record after the ``steady`` ones is a long one, and a short step would miss it.
    """
    spans = [(outcome.started_s, outcome.ended_s) for outcome in outcomes]
    latencies = [end - start for start, end in spans[batch_size : batch_size + steady + 1]]
    return seconds_per_record(spans, sum(latencies) / len(latencies))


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


def _spread(values: Floats) -> float:
    return float(values.std() / max(1, values.mean()))


def _standard_error(values: Floats) -> float:
    """Return the standard error of the mean. A single value is given an error of half itself."""
    return float(values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else values[0] / 2)
