"""Decides, while a step keeps the engine full, whether its pace has been measured enough."""

import itertools
import math
from typing import NamedTuple

from msgspec import structs

from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.evidence.steps import Step

_WELL_ENOUGH = 0.0125
"""The relative standard error of the pace."""
_SHARE_OF_THE_NIGHT = 0.1
_LONG_ENOUGH_S = 20.0
"""A forecast's soak runs for this share of the night, or this long, so that a trend can show."""
_MOST_SHARE = 1 / 4
_MOST_SHARE_IF_SLOWING = 1 / 2
"""Past this share of the night, a surer forecast is not worth its time."""


class Goal(NamedTuple):
    batches: int
    """The least to measure, after the batch that fills the engine."""
    least_records: int = 0
    least_s: float = 0.0
    night: int | None = None
    """How many records the pace is to forecast. It then has to be precise too."""


class Settling:
    """Measures a running step again each time that it has grown by a tenth, or by half a batch."""

    def __init__(self, step: Step, goal: Goal, *, waves: bool) -> None:
        self._step = step
        self._goal = goal
        self._waves = waves
        self._next_look = 0
        self._ended = 0

    def is_over(self) -> bool:
        """Ask this before each request."""
        step = self._step
        sent = len(step.ids)
        # The final pace will count only the records that had ended by the last request.
        ended = self._ended
        self._ended = len(step.outcomes)
        if sent >= (self._goal.night or math.inf):
            return True
        if sent < self._next_look:
            return False
        self._next_look = sent + max(step.batch_size // 2, sent // 10)
        is_broken = len(step.failed) > max(step.batch_size, sent / 2)
        return is_broken or self._has_met_its_goal(sent, ended)

    def _has_met_its_goal(self, sent: int, ended: int) -> bool:
        step = self._step
        goal = self._goal
        # Records that are still running are the long ones, so leave out all after the first.
        finished = {outcome.id: outcome for outcome in step.outcomes[:ended]}
        whole = [finished[id_] for id_ in itertools.takewhile(finished.__contains__, step.ids)]
        so_far = structs.replace(step, outcomes=whole)
        if not so_far.answered:
            return False
        pace = measure_pace(so_far, waves=self._waves, has_drained=False)
        elapsed_s = whole[-1].ended_s - step.started_s
        if not pace.steady or pace.blocks < goal.batches:
            return False
        if len(whole) < goal.least_records or elapsed_s < goal.least_s:
            return False
        if goal.night is None:
            return True
        share = sent / goal.night
        if pace.may_be_slowing:
            return share >= _MOST_SHARE_IF_SLOWING
        is_long_enough = share >= _SHARE_OF_THE_NIGHT or elapsed_s >= _LONG_ENOUGH_S
        is_precise = pace.relative_error(pace.lengths) <= _WELL_ENOUGH
        return (is_long_enough and is_precise) or share >= _MOST_SHARE
