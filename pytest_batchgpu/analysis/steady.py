"""Measures a step's steady pace: the rate at which records finish while the engine is full.

A *wave* is as many records as the engine holds. The first wave is the fill and the last is the
drain, and both are left out. Records of like length finish in bursts, so time is measured between
the mean finishes of whole waves.
"""

import itertools
import math
import statistics

from pytest_batchgpu.analysis.capacity import capacity_in
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.tuning import Pace
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stats import finite, percentile

_MOST_STRETCHES = 8
_BETWEEN_RUNS = 0.015
_UNSTEADY_ERROR = 0.25
_FEWEST_RECORDS = 120


def steady_pace(step: Step, limits: Limits) -> Pace:
    wave = _wave(step)
    total = len(step.outcomes)
    ends = sorted(outcome.ended_s for outcome in step.outcomes)[wave:-wave]
    if stretches := min(_MOST_STRETCHES, max(0, len(ends) // wave - 1)):
        length = (len(ends) - wave) // stretches
        marks = [statistics.fmean(ends[n * length :][:wave]) for n in range(stretches + 1)]
        times = [(later - earlier) / length for earlier, later in itertools.pairwise(marks)]
        seconds = max(statistics.fmean(times), 1e-9)
        if stretches > 2:
            error = statistics.stdev(times) / seconds / math.sqrt(stretches)
        else:  # Too few to show their own scatter, so go by that of the records' lengths.
            error = _scatter(step) / math.sqrt(stretches * length)
    else:
        seconds = step.elapsed_s / total
        error = _UNSTEADY_ERROR
    waits = [outcome.wait_s for outcome in step.outcomes]
    latencies = {50: limits.max_p50, 95: limits.max_p95, 99: limits.max_p99}
    return Pace(
        batch_size=step.batch_size,
        records_per_s=len(step.answered) / total / seconds,
        error=math.hypot(error, _BETWEEN_RUNS),
        p99_s=finite(percentile(waits, 99)),
        held=capacity_in(step).cap or wave,
        limited_by=capacity_in(step).limited_by,
        preemptions_per_record=(step.load.preemptions or 0) / total if step.load else 0.0,
        in_limits=len(step.failed) <= limits.max_error_rate * total
        and all(percentile(waits, p) <= limit for p, limit in latencies.items() if limit),
    )


def records_for_a_pace(like: Step) -> int:
    """Return how many records a step needs for its pace, if the engine holds as in ``like``.

    A short step is mostly fill and drain, so a longer one may hold as many as its peak.
    """
    size = like.batch_size
    peak = like.load.peak_running if like.load else 0
    return max(_FEWEST_RECORDS, 2 * size, min(6 * size, max(12 * _wave(like), 6 * peak)))


def _wave(step: Step) -> int:
    """An engine that queues stays full until fewer records are left than it holds."""
    found = capacity_in(step)
    load = step.load
    queued = found.limited_by and load and load.queued_readings > 1
    return min(found.held, step.batch_size) if queued and found.held else step.batch_size


def _scatter(step: Step) -> float:
    """Return the relative spread of the prompts' lengths or the answers', whichever is wider."""
    lengths = [o.prompt_chars for o in step.outcomes], [o.output_length for o in step.outcomes]
    return max(statistics.pstdev(each) / max(1, statistics.fmean(each)) for each in lengths)
