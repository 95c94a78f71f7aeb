"""Judges a share of a step's answers, such as the right ones, against a limit."""

import heapq
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_batchgpu import units
from pytest_batchgpu.checks.pairs import describe
from pytest_batchgpu.checks.stretches import bad_stretch
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.thoughts import MORE_ROOM_TO_THINK
from pytest_batchgpu.stats import at_least, wilson

ENOUGH_RECORDS = 500
"""From this many on, the measured share itself has to meet its limit."""
_EXAMPLES = 3
_NEIGHBOURS = 10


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

    @property
    def wrong_side(self) -> str:
        return "below" if self.is_floor else "above"

    def meets(self, share: float, allowance: float = 0.0) -> bool:
        return share >= self.limit - allowance if self.is_floor else share <= self.limit + allowance

    def examples(self, outcomes: list[Outcome]) -> list[str]:
        offenders = [each for each in outcomes if self.counts(each) is (not self.is_floor)]
        return list(map(describe, offenders[:_EXAMPLES]))


def thinking_advice(step: Step) -> str:
    """Say what to do about the step's answers that were cut off in a thought, if any were."""
    count = sum(outcome.thinking for outcome in step.outcomes)
    return f"{count:,} ran out of tokens while thinking: {MORE_ROOM_TO_THINK}." if count else ""


def is_judged_exactly(stage: StageEvidence, step: Step) -> bool:
    """Whether the step has enough records, or as many as any stage from this one on will have."""
    most = max(later.records for later in stage.run.plan[stage.number - 1 :])
    records = len(step.latest) if step.kind.repeats_records else len(step.ids)
    return step.kind.judged_exactly and records >= min(ENOUGH_RECORDS, most)


def share_within(
    stage: StageEvidence, step: Step, rule: ShareLimit, count: int, total: int
) -> Verdict:
    """Judge the share ``count`` of ``total``.

    Unless the step is judged exactly, it fails only if its whole 95% interval misses the limit.
    """
    share = count / total
    low, high = interval(step, count, total)
    best = high if rule.is_floor else low
    allowance = _allowance(stage.main, step, rule) if step.kind.hard_records else 0.0
    ok = rule.meets(share, allowance) or (
        not is_judged_exactly(stage, step) and rule.meets(best, allowance)
    )
    right_side = "which reaches" if rule.is_floor else "within"
    side = right_side if rule.meets(share) else rule.wrong_side
    summary = (
        f"{rule.what} is {units.share(share)} ({count:,} of {total:,}; 95% interval"
        f" {units.share(low)} to {units.share(high)}), {side} {rule.limit_name}."
    )
    if allowance and not rule.meets(share):
        summary += f" Its records are hard ones, which accounts for {allowance * 100:.1f} points."
    lines = [summary]
    unproven = []
    if not ok:
        lines = [f"{summary} {rule.fix}".strip(), *rule.examples(step.outcomes)]
    elif not rule.meets(share):
        lines.append("This is not yet proof either way.")
        if stage.is_last or not step.kind.in_ramp:  # A later stage settles the ramp's.
            unproven.append(f"That stage {stage.number}'s {step.label} meets its limit. {summary}")
    return decide(
        ok, "\n".join(lines), observed=share, limit=rule.limit, samples=total, unproven=unproven
    )


def interval(step: Step, count: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return a share's Wilson interval. A record that came round again counts once."""
    records = min(total, len(step.latest)) if step.kind.repeats_records else total
    return wilson(count / total * records, records, confidence)


def share_in_stretches(step: Step, rule: ShareLimit, alpha: float) -> Iterator[Verdict]:
    """Yield a failure if some stretch of a soak misses the limit, by an exact binomial test."""
    allowed = 1 - rule.limit if rule.is_floor else rule.limit
    unit = step.batch_size if rule.in_bursts else 1

    def p_value(flags: list[bool | None]) -> float:
        bad = flags.count(not rule.is_floor)
        total = len(flags) - flags.count(None)
        return at_least(bad // unit, math.ceil(total / unit), allowed)

    if stretch := bad_stretch(step, alpha, rule.counts, p_value):
        flags = [flag for flag in map(rule.counts, stretch.outcomes) if flag is not None]
        share = statistics.fmean(flags)
        summary = (
            f"{rule.what} is {units.share(share)} ({sum(flags):,} of {len(flags):,})"
            f" {stretch.when}, {rule.wrong_side} {rule.limit_name}."
        )
        message = "\n".join([summary, *rule.examples(stretch.outcomes)])
        yield decide(False, message, observed=share, limit=rule.limit, samples=len(flags))


def _allowance(main: Step, step: Step, rule: ShareLimit) -> float:
    """Return how much worse the main step's share was on this step's records than on all.

    For a record that the main step lacks, those with the nearest prompt lengths stand in.
    """
    known = {o.id: (o.prompt_chars, f) for o in main.outcomes if (f := rule.counts(o)) is not None}

    def in_main(outcome: Outcome) -> float:
        if outcome.id in known:
            return known[outcome.id][1]
        nearest = heapq.nsmallest(
            _NEIGHBOURS, known.values(), key=lambda each: abs(each[0] - outcome.prompt_chars)
        )
        return statistics.fmean(flag for _, flag in nearest)

    judged = [outcome for outcome in step.outcomes if rule.counts(outcome) is not None]
    if not (known and judged):
        return 0.0
    bias = statistics.fmean(map(in_main, judged)) - statistics.fmean(f for _, f in known.values())
    return max(0.0, -bias if rule.is_floor else bias)
