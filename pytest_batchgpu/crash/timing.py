"""Works out a job's steady pace from when its records began and ended."""

import itertools
import math
import statistics
from collections.abc import Mapping

from pytest_batchgpu.analysis.timeline import seconds_per_record
from pytest_batchgpu.crash.progress import TrialProgress
from pytest_batchgpu.evidence.trials import Timing, Trial

_STRETCHES = 8
_AT_ONCE_S = 0.05


def timing_of(
    trial: Trial, progress: TrialProgress, lengths: Mapping[str, int], batch_size: int
) -> Timing:
    """``lengths`` are those of the records' prompts."""
    starts = sorted(progress.began_at.values())
    steady = starts[batch_size:]
    size = max(batch_size, len(steady) // _STRETCHES)
    known = [lengths[record] for record in progress.ended_at if record in lengths]
    return Timing(
        lengths=known or list(lengths.values()),
        seconds_per_record=_seconds_per_record(trial, progress, starts),
        stretches_s=[later - earlier for earlier, later in itertools.pairwise(steady[::size])],
        failure=None if trial.unreadable and progress.ended_at else trial.failure,
    )


def _seconds_per_record(trial: Trial, progress: TrialProgress, starts: list[float]) -> float | None:
    began = progress.began_at
    ended = progress.ended_at
    if not ended:
        return None
    first = starts[0]
    last = starts[-1]
    if trial.calls is None:  # It loads its own model, so only its saved rows show its progress.
        later = sum(moment > first + _AT_ONCE_S for moment in starts)
        return (last - first) / later if 2 * later >= len(starts) else trial.elapsed_s / len(ended)
    with_the_drain = (max(ended.values()) - first) / len(ended)
    spans = [(moment, ended.get(record, math.inf)) for record, moment in began.items()]
    latency_s = statistics.fmean(moment - began[record] for record, moment in ended.items())
    return min(with_the_drain, seconds_per_record(spans, latency_s) or math.inf)
