"""How much slower the user's job is than a stage, which keeps the engine full."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from pytest_batchgpu.analysis.pace import MeasuredPace
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.trials import Timing

_SLOWER_WHEN_TIMED = 1.05
_SLOWER_IN_A_TRIAL = 1.2
"""Below these, a job's pace cannot be told from the stage's."""


class Slowdown(NamedTuple):
    times: float = 1.0
    error: float = 0.0
    """The relative standard error."""


def job_slowdown(stage: StageEvidence, pace: MeasuredPace, batch_size: int) -> Slowdown:
    timing = stage.saved.timing
    if timing and timing.seconds_per_record:
        return _on_the_real_input(timing, pace, batch_size)
    return Slowdown(_in_its_crash_trial(stage))


def _on_the_real_input(timing: Timing, pace: MeasuredPace, batch_size: int) -> Slowdown:
    ours_s = float(pace.at(np.array(timing.lengths, float)).mean()) / batch_size
    times = (timing.seconds_per_record or 0) / ours_s
    stretches = timing.stretches_s
    if times < _SLOWER_WHEN_TIMED:
        return Slowdown()
    if len(stretches) < 2 or not any(stretches):
        return Slowdown(times, 1 / 5)
    spread = statistics.stdev(stretches) / statistics.fmean(stretches)
    return Slowdown(times, spread / math.sqrt(len(stretches) - 1))


def _in_its_crash_trial(stage: StageEvidence) -> float:
    """Compare with the time that the main step took to finish as many records."""
    resume = stage.saved.resume
    main = stage.main
    if resume is None or resume.builtin_job or not (resume.trials and resume.trials[0].stops):
        return 1.0
    stop = resume.trials[0].stops[0]
    ends = sorted(outcome.ended_s - main.started_s for outcome in main.outcomes)
    if not (stop.finished and ends):
        return 1.0
    ours = ends[min(stop.finished, len(ends)) - 1] * max(1, stop.finished / len(ends))
    return stop.working_s / ours if stop.working_s > _SLOWER_IN_A_TRIAL * ours + 0.5 else 1.0
