"""Decides, while a soak runs, whether its pace is known well enough for a forecast."""

import itertools

from msgspec import structs

from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.steps import Step

_WELL_ENOUGH = 0.0125
"""The relative standard error of the pace."""
_FEWEST_BLOCKS = 4
_SHARE_OF_THE_NIGHT = 0.1
_LONG_ENOUGH_S = 20.0
"""A soak lasts for one of these at least, so that a trend can show."""
_MOST_SHARE = 1 / 4
_MOST_SHARE_IF_SLOWING = 1 / 2
"""Past this share of the night, a surer forecast is not worth its time."""


class Settling:
    def __init__(self, run: Run, soak: Step) -> None:
        window = run.settings.window
        real = run.real_input
        self._night = (window.records if window else None) or (real.records if real else 0)
        self._soak = soak
        self._waves = run.settings.feed == "waves"
        self._next_look = 0

    def is_over(self) -> bool:
        soak = self._soak
        sent = len(self._soak.ids)
        if sent < self._next_look:
            return sent >= self._night
        self._next_look = sent + max(soak.batch_size // 2, sent // 10)
        if sent >= self._night or len(soak.failed) > max(soak.batch_size, sent / 2):
            return True
        # Records that are still running are the long ones, so leave out all after the first.
        finished = {outcome.id: outcome for outcome in soak.outcomes[:]}
        whole = [finished[id_] for id_ in itertools.takewhile(finished.__contains__, soak.ids)]
        so_far = structs.replace(soak, outcomes=whole)
        if not so_far.answered:
            return False
        pace = measure_pace(so_far, waves=self._waves)
        share = sent / self._night
        elapsed_s = whole[-1].ended_s - soak.started_s
        is_known = (
            (share >= _SHARE_OF_THE_NIGHT or elapsed_s >= _LONG_ENOUGH_S)
            and not pace.may_be_slowing
            and pace.relative_error(pace.lengths) <= _WELL_ENOUGH
        )
        most = _MOST_SHARE_IF_SLOWING if pace.may_be_slowing else _MOST_SHARE
        return pace.steady and pace.blocks >= _FEWEST_BLOCKS and (is_known or share >= most)
