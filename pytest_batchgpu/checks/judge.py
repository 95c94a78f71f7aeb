"""Turns findings into verdicts. Every level of the false-alarm budget comes from here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.table import tests_in
from pytest_batchgpu.checks.verdicts import all_of
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.settings.schema import Limits

_FOR_THE_BOUNDS = 0.65
"""The share of the budget that goes to the findings whose bounds a pass states."""
SELDOM = 0.02
"""More answers are gathered for harm that chance gives this seldom."""
_SELDOM_FOR_A_BOUND = 0.3
"""The same for harm whose bound a pass states, where more answers also narrow that bound."""
_WORTH_A_WORD = 0.05
"""Harm that passes, though chance gives it this seldom, is listed as not proven."""
_GROSS_MARGINS = 2
_GROSS_SHARE = 0.25
"""Harm is *gross* from so many times its margin, or without one, from this share of records."""
_LESS_DOUBT = 4
"""Gross harm is inconclusive at so many times the level: a small step could never prove it."""
_MOST_RECORDS = 10**6


@dataclass(frozen=True)
class Judge:
    """Judges one gate's findings at one stage.

    A *level* is the chance of a false alarm that it may spend. The findings share it evenly, and
    one whose p-value is under its share fails. ``_decide`` has the rest of the rules.
    """

    limits: Limits
    level: float
    level_of_bounds: float | None = None
    """For the findings that have a margin, at the stage whose bounds a pass states."""
    decided_later: bool = False
    """A later stage will settle the margins."""

    @classmethod
    def of(cls, stage: StageEvidence) -> Self:
        run = stage.run
        budget = stage.limits.false_alarm_rate
        level = budget * (1 - _FOR_THE_BOUNDS) / max(1, tests_in(run))
        claimed = stage.ahead.claimed_number
        if stage.number != claimed:
            return cls(stage.limits, level, decided_later=stage.number < claimed)
        bounded = [
            stage.ahead.has_a_larger_batch,  # Bad records under load.
            stage.ahead.has_a_larger_batch and run.has_gold,  # Accuracy under load.
            run.baseline is not None and run.has_gold,  # Accuracy since the baseline.
        ]
        return cls(stage.limits, level, budget * _FOR_THE_BOUNDS / max(1, sum(bounded)))

    @classmethod
    def outside_a_stage(cls, limits: Limits, comparisons: int = 1, *, tests: int = 1) -> Self:
        """For one of several ``comparisons``, in each of which it is called ``tests`` times."""
        budget = limits.false_alarm_rate / comparisons
        return cls(limits, budget * (1 - _FOR_THE_BOUNDS) / tests, budget * _FOR_THE_BOUNDS)

    @property
    def earlier(self) -> "Judge":
        """The same, for a stage before the last."""
        return replace(self, level_of_bounds=None, decided_later=True)

    def __call__(self, parts: Iterable[Part]) -> Verdict:
        [verdict] = self.each([list(parts)])
        return verdict

    def each(self, groups: Sequence[Sequence[Part]]) -> list[Verdict]:
        """Return a verdict for each group."""
        # Pairs that are all alike could not have raised an alarm, and a limit that nothing counts
        # against is far from one. They need no share.
        budgets = [
            self._budget_for(part)
            for group in groups
            for part in group
            if isinstance(part, Finding)
            and not (part.harm.is_flat and (part.harm.is_paired or part.is_limit))
        ]

        def verdict(part: Part) -> Verdict:
            if isinstance(part, Verdict):
                return part
            budget = self._budget_for(part)
            return self._decide(part, budget / max(1, budgets.count(budget)) / part.looks)

        return [all_of(map(verdict, group)) for group in groups]

    def _budget_for(self, finding: Finding) -> float:
        if finding.is_limit:
            return self.limits.false_alarm_rate
        if finding.margin and finding.is_claimed and self.level_of_bounds:
            return self.level_of_bounds
        return self.level

    def _decide(self, found: Finding, level: float) -> Verdict:
        """Take the first row that fits in the table of docs/concepts.md."""
        margin = found.margin.size_in(self.limits) if found.margin else None
        verdict = Verdict(
            verdict="pass",
            message="" if found.is_quiet else found.summary,
            observed=found.harm.mean if found.observed is None else found.observed,
            limit=margin if found.limit is None else found.limit,
            samples=found.harm.records,
            bounds={found.margin.name: found.bound} if found.margin and found.is_claimed else {},
            unproven=list(found.unproven),
        )
        wants = [found.wants] if found.wants else []
        if self._shows_harm(found, level):
            why = "" if found.is_limit else " That is more than harmless noise explains."
            message = "\n".join([found.summary + why, *found.details])
            return structs.replace(verdict, verdict="fail", message=message, unproven=[])
        if margin is not None and found.bound <= margin:
            return verdict
        if doubt := self._doubt(found, level):
            lines = [found.summary, f"{doubt} {self._what_settles(found, level)}", *found.details]
            message = "\n".join(lines)
            return structs.replace(verdict, verdict="inconclusive", message=message, wants=wants)
        is_worth_gathering = self._is_worth_gathering(found)
        is_worth_a_word = not (found.is_limit or self.decided_later) and is_worth_gathering
        if is_worth_a_word and found.chance() * found.looks <= _WORTH_A_WORD:
            verdict.unproven.append(
                f"That this is only noise, which seldom does it: {found.summary}"
            )
        verdict.wants = wants if is_worth_gathering or found.is_near_limit else []
        return verdict

    def _asked(self, found: Finding) -> float | None:
        return found.margin.asked_in(self.limits) if found.margin else None

    def _is_accepted(self, found: Finding) -> bool:
        """Harm within a margin that the user set is theirs to accept, once that is shown."""
        asked = self._asked(found)
        return asked is not None and found.harm.mean <= asked

    def _shows_harm(self, found: Finding, level: float) -> bool:
        return not self._is_accepted(found) and found.p_value() <= level

    def _doubt(self, found: Finding, level: float) -> str | None:
        """Say why it is inconclusive, if it is."""
        asked = self._asked(found)
        if found.is_past_limit:
            return "That is not yet proof either way."
        if found.margin and asked is not None and found.is_claimed and not self.decided_later:
            return (
                f"Up to {units.share(found.bound)} is still possible, and"
                f" gates.max_{found.margin.name} is {units.share(asked)}."
            )
        if self._is_gross(found):
            least = self.limits.false_alarm_rate / _LESS_DOUBT / found.looks
            level = max(level * _LESS_DOUBT, least)
        if not self._is_accepted(found) and found.chance() <= level:
            return "Chance seldom gives that, but it is not yet proof."
        return None

    def _is_gross(self, found: Finding) -> bool:
        if found.is_limit or found.control or self.decided_later:
            return False
        gross = _GROSS_MARGINS * found.margin.size_in(self.limits) if found.margin else _GROSS_SHARE
        return found.harm.mean - found.tolerance > gross

    def _is_worth_gathering(self, found: Finding) -> bool:
        if self._is_accepted(found) or found.harm.total < 2:
            return False
        is_stated = found.margin and found.is_claimed and not self.decided_later
        usual = _SELDOM_FOR_A_BOUND if is_stated and found.control is None else SELDOM
        return found.suspicion() * found.looks <= usual

    def _what_settles(self, found: Finding, level: float) -> str:
        """Say how many records would decide it, at the same rates."""
        margin = found.margin.size_in(self.limits) if found.margin else -1
        # How much wider the bound is, for the harm that the measure cannot see.
        unseen = found.bound / max(found.harm.most(), 1e-9)
        records = float(found.harm.records)
        while (records := 1.2 * records) < _MOST_RECORDS:
            more = found.times(records / found.harm.records)
            if self._shows_harm(more, level) or more.harm.most() * unseen <= margin:
                return f"About {float(f'{records:.2g}'):,.0f} records would settle it."
        return "No number of such records would settle it."
