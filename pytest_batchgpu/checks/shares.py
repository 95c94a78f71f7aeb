"""Measures a share of a step's answers, such as the right ones, against a limit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.findings import EXAMPLES, Finding
from pytest_batchgpu.checks.pairs import describe
from pytest_batchgpu.checks.stretches import in_stretches
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.plan.steps import MORE
from pytest_batchgpu.routes.thoughts import MORE_ROOM_TO_THINK
from pytest_batchgpu.stats import wilson

ENOUGH_RECORDS = 500
"""From this many on, the measured share itself has to meet its limit."""


@dataclass(frozen=True)
class ShareLimit:
    what: str
    """The share's name, to start a sentence with."""
    counts: Callable[[Outcome], bool | None]
    """Whether an outcome is in the share. None leaves it out of the total too."""
    limit: float
    limit_name: str
    """Such as "gates.max_truncated = 10.0%"."""
    is_floor: bool = False
    fix: str = ""
    in_bursts: bool = False
    """It is the engine's doing, and no record's. So in a stretch a whole batch counts as one."""
    describe: Callable[[Outcome], str] = describe

    @property
    def tolerance(self) -> float:
        return 1 - self.limit if self.is_floor else self.limit

    def meets(self, share: float) -> bool:
        return share >= self.limit if self.is_floor else share <= self.limit

    def side_of(self, share: float) -> str:
        kept, broken = ("which reaches", "below") if self.is_floor else ("within", "above")
        return f"{kept if self.meets(share) else broken} {self.limit_name}"

    def details(self, outcomes: list[Outcome]) -> list[str]:
        offenders = [each for each in outcomes if self.counts(each) is (not self.is_floor)]
        return [*filter(None, [self.fix]), *map(self.describe, offenders[:EXAMPLES])]


def thinking_advice(step: Step) -> str:
    """Say what to do about the step's answers that were cut off in a thought, if any were."""
    count = sum(outcome.thinking for outcome in step.outcomes)
    return f"{count:,} ran out of tokens while thinking: {MORE_ROOM_TO_THINK}." if count else ""


def is_judged_exactly(stage: StageEvidence, step: Step) -> bool:
    """Whether the step has enough records, or as many as any stage from this one on will have."""
    most = max(later.records for later in stage.run.plan[stage.number - 1 : stage.run.through])
    return step.kind.judged_exactly and step.records >= min(ENOUGH_RECORDS, most)


def share_within(
    stage: StageEvidence, step: Step, rule: ShareLimit, count: int, total: int
) -> Finding:
    """Measure the share ``count`` of ``total``."""
    share = count / total
    low, high = interval(step, count, total)
    summary = (
        f"{rule.what} is {units.share(share)} ({count:,} of {total:,}; 95% interval"
        f" {units.share(low)} to {units.share(high)}), {rule.side_of(share)}."
    )
    is_exact = is_judged_exactly(stage, step)
    can_wait = step.kind.in_ramp and not stage.is_last
    claim = f"That stage {stage.number}'s {step.label} meets its limit. {summary}"
    unproven = [] if rule.meets(share) or is_exact or can_wait else [claim]
    harm = Harm.among(total - count if rule.is_floor else count, total, step.records)
    hardness = 0.0
    if step.kind.hard_records and not rule.in_bursts and rule.tolerance > 0:
        harm, hardness = _beside_the_main_step(stage.main, step, rule)
    return Finding(
        harm=harm,
        summary=summary,
        details=rule.details(step.outcomes),
        tolerance=rule.tolerance + hardness,
        is_limit=True,
        is_past_limit=is_exact and not rule.meets(share),
        is_near_limit=is_exact and low < rule.limit < high and _was_past(step, rule),
        wants="answers",
        observed=share,
        limit=rule.limit,
        unproven=unproven,
    )


def _beside_the_main_step(main: Step, step: Step, rule: ShareLimit) -> tuple[Harm, float]:
    """Return the harm in the records that both have, and how much harder those were in ``main``."""
    before, after = (
        {o.id: flag != rule.is_floor for o in each.outcomes if (flag := rule.counts(o)) is not None}
        for each in (main, step)
    )
    shared = after.keys() & before
    usual = sum(before.values()) / max(1, len(before))
    hardness = sum(before[id_] for id_ in shared) / max(1, len(shared)) - usual
    return Harm.among(sum(after[id_] for id_ in shared), len(shared)), max(0, hardness)


def _was_past(step: Step, rule: ShareLimit) -> bool:
    """Whether the share missed its limit without the answers that were gathered."""
    flags = [rule.counts(outcome) for outcome in step.outcomes if outcome.step != MORE.name]
    known = [flag for flag in flags if flag is not None]
    return bool(known) and not rule.meets(sum(known) / len(known))


def interval(step: Step, count: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return a share's Wilson interval. A record that came round again counts once."""
    records = min(total, step.records)
    return wilson(count / total * records, records, confidence)


def share_in_stretches(step: Step, rule: ShareLimit) -> Iterator[Finding]:
    unit = step.batch_size if rule.in_bursts else 1

    def find(flags: list[tuple[Outcome, bool]], when: str) -> Finding | None:
        count = sum(flag for _, flag in flags)
        share = count / len(flags)
        if rule.meets(share):
            return None
        bad = len(flags) - count if rule.is_floor else count
        return Finding(
            harm=Harm.among(bad // unit, math.ceil(len(flags) / unit)),
            summary=(
                f"{rule.what} is {units.share(share)} ({count:,} of {len(flags):,}) {when},"
                f" {rule.side_of(share)}."
            ),
            details=rule.details([outcome for outcome, _ in flags]) if when else (),
            tolerance=rule.tolerance,
            is_limit=True,
            observed=share,
            limit=rule.limit,
        )

    return in_stretches(step, lambda o: None if (f := rule.counts(o)) is None else (o, f), find)
