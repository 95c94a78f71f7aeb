"""Runs the reference and the candidates, picks the winner, and confirms it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pytest_batchgpu.errors import EngineError, OutOfTime
from pytest_batchgpu.evidence.bounds import Bounds
from pytest_batchgpu.evidence.tuning import Pace
from pytest_batchgpu.plan.planner import with_batch_size
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.tune.proposals import better_batch_size, propose, why_none
from pytest_batchgpu.tune.result import CandidateRow, SearchResult, Standing, row_of
from pytest_batchgpu.tune.runs import CandidateRun, Runs, is_usable_reference
from pytest_batchgpu.tune.setup import Entrant, Setup

_ROOM = 2.0
"""The time that is kept for the winner's second run, over that of its screening."""


class _Contender(NamedTuple):
    entrant: Entrant
    pace: Pace
    row: CandidateRow
    seconds: float


class Search:
    """Screens the reference, and then each candidate against it.

    A candidate that passes, holds its answers and seems faster is a contender. The contenders run
    the whole plan, the fastest first, and the first that confirms all three is recommended.
    """

    def __init__(
        self, setup: Setup, runs: Runs, on_progress: Callable[[SearchResult], None]
    ) -> None:
        self._setup = setup
        self._runs = runs
        self._on_progress = on_progress
        self.result = SearchResult()
        self.best: Settings | None = None
        self.has_a_reference = False
        self._contenders: list[_Contender] = []
        """The fastest first."""

    def run(self) -> None:
        setup = self._setup
        result = self.result
        reference, row = self._try(setup.reference, None)
        self._add(row)
        if not (reference and is_usable_reference(reference) and (pace := reference.pace)):
            result.reason = "The reference did not pass, so there is nothing to compare with."
            return
        self.has_a_reference = True
        entrants = setup.candidates or [
            setup.entrant(*each) for each in propose(reference, pace, setup.reference.settings)
        ]
        if not entrants:
            result.reason = why_none(pace, setup.reference.settings)
            return
        result.notes += [f"Proposed {each.name}. {each.why}" for each in entrants if each.why]
        if setup.candidates and (better := better_batch_size(reference)):
            result.notes.append(
                f"A quick trial of the reference did better at batch {better.batch_size}. To have"
                f" that judged, add a [[candidate]] with batch_size = {better.batch_size}."
            )
        for entrant in entrants:
            self._enter(entrant, reference, pace)
        for contender in self._contenders:
            if not self.best:
                self._confirm(contender, reference, pace)
        if not self._contenders:
            result.reason = (
                "No candidate passes the gates, holds its answers and beats the reference by more"
                " than noise."
            )
        if untried := sum(row.verdict == "not tried" for row in result.candidates):
            result.reason += f" {untried} did not fit in time_budget: run the command again."

    def _enter(self, entrant: Entrant, reference: CandidateRun, usual: Pace) -> None:
        reserve_s = _ROOM * self._contenders[0].seconds if self._contenders else 0
        tried, row = self._try(entrant, reference, reserve_s=reserve_s)
        if tried and (pace := tried.pace) and row.verdict == "pass":
            no_gain = _why_no_gain(entrant, pace, reference, usual, Pace.seems_to_beat)
            if doubt := _why_stale(tried, reference) or no_gain:
                row.findings.append(doubt)
            else:
                self._contenders.append(_Contender(entrant, pace, row, tried.seconds))
                self._contenders.sort(key=lambda each: -each.pace.records_per_s)
        self._add(row)

    def _confirm(self, leader: _Contender, reference: CandidateRun, usual: Pace) -> None:
        """The fastest of several was partly lucky, so the second run gives the gain."""
        result = self.result
        name = leader.entrant.name
        size = leader.pace.batch_size
        settings = with_batch_size(leader.entrant.settings, size)
        tried, row = self._try(Entrant(name, settings, sweeps=False), reference, again=True)
        pace = tried.pace if tried and row.verdict == "pass" else None
        doubt = None
        if tried and pace:
            no_gain = _why_no_gain(leader.entrant, pace, reference, usual, Pace.beats)
            doubt = _why_stale(tried, reference) or no_gain
        if pace and not doubt:
            error = (row.gain or 0) * math.hypot(pace.error, usual.error)
            result.recommended = name
            result.gain = row.gain
            self.best = settings
            result.unproven = row.unproven + self._left_out()
            result.reason = (
                f"Use {name} at batch {size}. In a second run it was {row.gain:.2f} ± {error:.2f}"
                " times as fast as the reference, and its answers held."
            )
            if row.accuracy_drop is not None:
                result.reason += f" {Bounds(row.accuracy_drop).claim()}"
            return
        result.reason = f"{name} seemed faster, but a second run did not confirm it."
        if row.verdict == "not tried":
            result.reason += " That run did not fit in time_budget: run the command again."
        causes = [doubt] if doubt else row.findings
        leader.row.findings += [f"In its second run: {cause}" for cause in causes]
        if row.verdict in ("fail", "changed"):
            leader.row.verdict = row.verdict

    def _try(
        self,
        entrant: Entrant,
        reference: CandidateRun | None,
        reserve_s: float = 0,
        *,
        again: bool = False,
    ) -> tuple[CandidateRun | None, CandidateRow]:
        try:
            tried = self._runs.of(entrant, reference, reserve_s=reserve_s, again=again)
        except (EngineError, OutOfTime) as error:
            verdict: Standing = "not tried" if isinstance(error, OutOfTime) else "fail"
            return None, CandidateRow(name=entrant.name, verdict=verdict, findings=[str(error)])
        return tried, row_of(entrant.name, tried, reference or tried, self._setup.given)

    def _add(self, row: CandidateRow) -> None:
        self.result.candidates.append(row)
        self._on_progress(self.result)

    def _left_out(self) -> list[str]:
        given = self._setup.given
        parts = {"the baseline gate": given.baseline, "the reuse study": given.reuse}
        return [f"That {part} passes: a search leaves it out." for part in parts if parts[part]]


def _why_stale(tried: CandidateRun, reference: CandidateRun) -> str | None:
    """A search that resumes keeps its reference's run, though the engine may have been upgraded."""
    old, new = (each.run.fingerprint.engine_version for each in (reference, tried))
    installs = [
        (s.engine, s.engine_python, s.engine_command, s.url, s.ray_address)
        for s in (reference.run.settings, tried.run.settings)
    ]
    if old != new and installs[0] == installs[1]:
        return f"The engine went from version {old} to {new} during the search. Pass a new --out."
    return None


def _why_no_gain(
    entrant: Entrant,
    pace: Pace,
    reference: CandidateRun,
    usual: Pace,
    beats: Callable[[Pace, Pace], bool],
) -> str | None:
    if not beats(pace, usual):
        return "It is no faster than the reference, beyond noise."
    best = better_batch_size(reference)
    if entrant.sweeps and best and pace.batch_size != usual.batch_size and not beats(pace, best):
        return f"Its gain is the batch size's: the reference is as fast at {best.batch_size}."
    return None
