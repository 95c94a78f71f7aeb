"""Turns findings into verdicts. Every level of the false-alarm budget comes from here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.table import tests_in
from pytest_batchgpu.checks.verdicts import across_steps, all_of, decide
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN, MORE
from pytest_batchgpu.settings.schema import Limits

_FOR_THE_BOUNDS = 0.65
"""The share of the budget that goes to the findings whose bounds a pass states."""
_IN_SIGHT = 0.3
_IN_SIGHT_EARLY = 0.02
"""More is gathered for harm that chance gives this seldom: at the claimed stage, and before it."""
_WORTH_A_WORD = 0.05
_GROSS_MARGINS = 2
_GROSS_WITHOUT_A_MARGIN = 0.25
_LESS_DOUBT = 4
_MOST_RECORDS = 10**6


@dataclass(frozen=True)
class Judge:
    """Judges one gate's findings at one stage. They share its levels evenly."""

    limits: Limits
    level: float
    level_of_bounds: float | None = None
    """For the findings that have a margin, at the stage whose bounds a pass states."""
    can_wait: bool = False
    """A later stage will settle the margins."""

    @classmethod
    def of(cls, stage: StageEvidence) -> Self:
        run = stage.run
        budget = stage.limits.false_alarm_rate
        level = budget * (1 - _FOR_THE_BOUNDS) / max(1, tests_in(run))
        claimed = stage.ahead.claimed_number
        under_load = stage.ahead.has_a_larger_batch * (1 + run.has_gold)
        bounds = max(1, under_load + (run.has_gold and run.baseline is not None))
        of_bounds = budget * _FOR_THE_BOUNDS / bounds if stage.number == claimed else None
        return cls(stage.limits, level, of_bounds, can_wait=stage.number < claimed)

    @classmethod
    def outside_a_stage(cls, limits: Limits, comparisons: int = 1, *, tests: int = 1) -> Self:
        """For one of several ``comparisons``, in each of which it is called ``tests`` times."""
        budget = limits.false_alarm_rate / comparisons
        return cls(limits, budget * (1 - _FOR_THE_BOUNDS) / tests, budget * _FOR_THE_BOUNDS)

    @property
    def earlier(self) -> "Judge":
        """The same, for a stage before the last."""
        return replace(self, level_of_bounds=None, can_wait=True)

    def __call__(self, parts: Iterable[Part]) -> Verdict:
        [verdict] = self.each([list(parts)])
        return verdict

    def each(self, groups: Sequence[Sequence[Part]]) -> list[Verdict]:
        """Return a verdict for each group."""
        # Pairs that are all alike could not have raised an alarm, and a limit that nothing counts
        # against is far from one. They need no share.
        purses = [
            self._purse(part)
            for group in groups
            for part in group
            if isinstance(part, Finding)
            and not (part.harm.is_flat and (part.harm.is_paired or part.is_limit))
        ]

        def verdict(part: Part) -> Verdict:
            if isinstance(part, Verdict):
                return part
            purse = self._purse(part)
            return self._decide(part, purse / max(1, purses.count(purse)) / part.looks)

        return [all_of(map(verdict, group)) for group in groups]

    def _purse(self, finding: Finding) -> float:
        if finding.is_limit:
            return self.limits.false_alarm_rate
        return (finding.margin and finding.is_claimed and self.level_of_bounds) or self.level

    def _decide(self, found: Finding, level: float) -> Verdict:
        harm = found.harm
        margin = found.margin.size_in(self.limits) if found.margin else None
        asked = found.margin.asked_in(self.limits) if found.margin else None
        verdict = Verdict(
            verdict="pass",
            message="" if found.is_quiet else found.summary,
            observed=harm.mean if found.observed is None else found.observed,
            limit=margin if found.limit is None else found.limit,
            samples=harm.records,
            bounds={found.margin.name: found.bound} if found.margin and found.is_claimed else {},
            unproven=list(found.unproven),
        )
        # Harm within a margin that the user set is theirs to accept, once it is shown to be so.
        is_accepted = asked is not None and harm.mean <= asked
        if found.p_value() <= level and not is_accepted:
            verdict.verdict = "fail"
            why = [] if found.is_limit else ["That is more than harmless noise explains."]
            verdict.message = "\n".join([" ".join([found.summary, *why]), *found.details])
            verdict.unproven = []
            return verdict
        if margin is not None and found.bound <= margin:
            return verdict
        chance = 1.0 if is_accepted else found.chance()
        gross = _GROSS_WITHOUT_A_MARGIN if margin is None else _GROSS_MARGINS * margin
        is_plain = not (found.is_limit or found.control or self.can_wait)
        is_gross = is_plain and harm.mean - found.tolerance > gross
        is_seldom = chance <= (self._level_of_gross_harm(found, level) if is_gross else level)
        misses_its_margin = asked is not None and found.is_claimed and not self.can_wait
        if is_seldom or found.is_past_limit or misses_its_margin:
            verdict.verdict = "inconclusive"
            verdict.message = "\n".join([found.summary, self._doubt(found, level), *found.details])
        elif (
            is_accepted or found.suspicion() * found.looks > self._in_sight(found) or harm.total < 2
        ):
            if not found.is_near_limit:
                return verdict
        elif chance * found.looks <= _WORTH_A_WORD and not (found.is_limit or self.can_wait):
            verdict.unproven.append(
                f"That this is only noise, which seldom does it: {found.summary}"
            )
        verdict.wants = [found.wants] if found.wants else []
        return verdict

    def _level_of_gross_harm(self, found: Finding, level: float) -> float:
        """Only a small step sees gross harm by chance, so less doubt is enough to hold it up."""
        return max(level * _LESS_DOUBT, self.limits.false_alarm_rate / _LESS_DOUBT / found.looks)

    def _in_sight(self, finding: Finding) -> float:
        is_claimed_now = finding.margin and finding.is_claimed and not self.can_wait
        return _IN_SIGHT if is_claimed_now and finding.control is None else _IN_SIGHT_EARLY

    def _doubt(self, found: Finding, level: float) -> str:
        """Say why it is undecided, and how many records would decide it at the same rates."""
        harm = found.harm
        margin = found.margin.size_in(self.limits) if found.margin else found.tolerance
        is_asked = found.margin is not None and found.margin.asked_in(self.limits) is not None
        why = "Chance seldom gives that, but it is not yet proof."
        if found.is_past_limit:
            why = "That is not yet proof either way."
        elif found.margin and is_asked:
            why = (
                f"Up to {units.share(found.bound)} is still possible, and"
                f" gates.max_{found.margin.name} is {units.share(margin)}."
            )
        unseen = found.bound / max(harm.most(), 1e-9)
        records = float(harm.records)
        while (records := 1.2 * records) < _MOST_RECORDS:
            more = found.times(records / harm.records)
            is_proof = more.p_value() <= level and not (is_asked and harm.mean <= margin)
            if is_proof or (found.margin and more.harm.most() * unseen <= margin):
                return f"{why} About {float(f'{records:.2g}'):,.0f} records would settle it."
        return f"{why} No number of such records would settle it."


def judge_steps(
    stage: StageEvidence, rules: Callable[[Step], Iterable[Part]], *, pools: bool = True
) -> Verdict:
    """Apply a gate's rules to every step that it judges.

    Only the main step's findings give bounds, and only it can be given more. If the gate ``pools``,
    it comes with the answers that were gathered for it.
    """
    judge = Judge.of(stage)
    main = stage.gathered if pools else stage.main

    def parts_of(step: Step) -> list[Part]:
        if step.kind is MAIN:
            return list(rules(main))
        return [
            replace(part, is_claimed=False, wants=None)
            if isinstance(part, Finding)
            else structs.replace(part, wants=[])
            for part in rules(step)
        ]

    steps = [step for step in stage.steps if not (pools and step.kind is MORE)]
    verdict = across_steps(steps, judge.each(list(map(parts_of, steps))))
    if main is stage.main or verdict.failed:
        return verdict
    return all_of([verdict, _undiluted(judge, rules(stage.main))])


def _undiluted(judge: Judge, parts: Iterable[Part]) -> Verdict:
    """Judge the main step alone. A fault of sustained load need not recur in a short round."""
    findings = [
        replace(part, is_past_limit=False, is_near_limit=False)
        for part in parts
        if isinstance(part, Finding)
    ]
    alone = replace(judge, can_wait=True)(findings or [decide(True, "")])
    if alone.failed:
        message = f"Without the answers that were gathered: {alone.message}"
        return structs.replace(alone, message=message, wants=[])
    # If its harm was in sight, its own bound is stated, unless that would widen a set margin.
    stated = [f for f in findings if f.margin and f.margin.asked_in(judge.limits) is None]
    in_sight = [f for f in stated if not f.is_limit and f.chance() <= _IN_SIGHT_EARLY]
    bounds = {each.margin.name: each.bound for each in in_sight if each.margin}
    return Verdict(verdict="pass", message="", bounds=bounds)
