"""Measures a share of a step's answers, such as the right ones, against a limit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.pairs import describe
from pytest_batchgpu.checks.stretches import in_stretches
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.routes.thoughts import MORE_ROOM_TO_THINK
from pytest_batchgpu.stats import wilson

ENOUGH_RECORDS = 500
"""From this many on, the measured share itself has to meet its limit."""
_EXAMPLES = 3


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
    """Records that run together tend to share it, so in a stretch a whole batch counts as one."""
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
        return [*filter(None, [self.fix]), *map(self.describe, offenders[:_EXAMPLES])]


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
) -> Part:
    """Measure the share ``count`` of ``total``. A limit holds only for a random sample."""
    found = share_finding(stage, step, rule, count, total)
    if not step.kind.hard_records:
        return found
    claims = [f"{claim} Its records are hard ones." for claim in found.unproven]
    return decide(True, found.summary, unproven=claims)


def share_finding(
    stage: StageEvidence, step: Step, rule: ShareLimit, count: int, total: int
) -> Finding:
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
    return Finding(
        harm=Harm.among(total - count if rule.is_floor else count, total, step.records),
        summary=summary,
        details=rule.details(step.outcomes),
        tolerance=rule.tolerance,
        is_limit=True,
        is_past_limit=is_exact and not rule.meets(share),
        wants="answers",
        observed=share,
        limit=rule.limit,
        unproven=unproven,
    )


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
