"""Judges a step by token scores: for rare corrupt records, and for a broad drift.

Healthy models differ too much in their noise for a fixed limit. So both tests are against the
control, which is the scores of the answers from the smallest batch.
"""

import bisect
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.checks.verdicts import all_of, decide
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.stats import POWER, at_least, fisher, percentile
from pytest_batchgpu.text import one_line

DEFAULT_MAX_MARGIN = 3.0
LEAST_DRIFT = 0.002
"""A mean margin up to this is never a drift. A control's can be exactly zero."""
DRIFT_OVER_NOISE = 3
_CORRUPT_OVER_NOISE = 4
_HEALTHY_RATE = 0.001
"""The share of corrupt-looking records that a healthy engine may have, if its control has none."""
_LEAST_CONTROLS = 4
_EXAMPLES = 3


class Control(NamedTuple):
    scores: Sequence[Scored]
    batch_size: int
    max_margin: float
    """A record with a token over this is corrupt."""

    @classmethod
    def of(cls, scores: Sequence[Scored], batch_size: int, floor: float | None) -> "Control":
        """Set the limit well over the controls' noise. One corrupt control does not raise it."""
        worsts = sorted(each.worst for each in scores)
        usual = min(percentile(worsts, 98), worsts[-2])
        limit = max(floor or DEFAULT_MAX_MARGIN, _CORRUPT_OVER_NOISE * usual)
        return cls(scores, batch_size, max(limit, 2 * worsts[-1]) if worsts[-1] <= limit else limit)


def control_of(stage: StageEvidence) -> Control | None:
    size = min(step.batch_size for step in (stage.main, *stage.ramp_so_far))
    scores = {s.id: s for step in stage.ramp_so_far if step.batch_size == size for s in step.scores}
    if len(scores) < _LEAST_CONTROLS:
        return None
    return Control.of(list(scores.values()), size, stage.limits.max_margin)


def by_token_scores(step: Step, control: Control, alpha: float) -> Verdict:
    """Make both tests, each at ``alpha``. The ``limit`` is the least corrupt share that shows."""
    return all_of([few_corrupt(step, control, alpha), _no_drift(step, control, alpha)])


def few_corrupt(step: Step, control: Control, alpha: float, whose: str = "") -> Verdict:
    """``whose`` names the engine of the ``control``, if that is not the step's own."""
    total = len(step.scores) + step.unchanged
    limit = control.max_margin
    corrupt = sorted((s for s in step.scores if s.worst > limit), key=lambda s: -s.worst)
    in_control = sum(s.worst > limit for s in control.scores)
    controls = len(control.scores)

    def p_value(count: int) -> float:
        unlike_control = fisher(in_control, controls, count, total) if in_control else 0
        return max(at_least(count, total, _HEALTHY_RATE), unlike_control)

    needed = max(2, bisect.bisect(range(total + 1), False, key=lambda k: p_value(k) <= alpha))
    visible = _least_share(lambda share: at_least(needed, total, share) >= POWER)
    ok = len(corrupt) < needed
    lines = [
        f"By token scores, {len(corrupt):,} of {units.count(total, 'answer')} have a token over"
        f" {limit:.3g} nats behind the likeliest, against {in_control:,} of {controls:,}"
        f" {f'from {whose}' if whose else f'at batch {control.batch_size}'}."
    ]
    if not ok:
        lines[0] += f" {'This engine' if whose else 'The load'} corrupts answers."
    elif visible:
        lines[0] += f" This could have seen {units.share(visible)} of records corrupted."
    lines += [
        f"  id {one_line(s.id, 60)}, {s.worst:.3g} nats: {s.excerpt}" for s in corrupt[:_EXAMPLES]
    ]
    verdict = decide(
        ok, "\n".join(lines), observed=len(corrupt) / total, limit=visible, samples=total
    )
    if ok and corrupt:
        verdict.unproven.append(
            f"That no answer is corrupt: {len(corrupt):,} of {total:,} in the {step.label} look it,"
            " which is too few to rule out noise."
        )
    return verdict


def _least_share(is_seen: Callable[[float], bool]) -> float | None:
    found = bisect.bisect(range(1001), False, key=lambda permille: is_seen(permille / 1000))
    return found / 1000 if found <= 1000 else None


def _no_drift(step: Step, control: Control, alpha: float) -> Verdict:
    """Fail a mean margin far over the control's, unless a few records account for it.

    Unchanged answers were not scored, and count as zero, which can only understate a drift.
    """
    ours = [each.mean for each in step.scores] + [0.0] * step.unchanged
    theirs = [each.mean for each in control.scores]
    mean = statistics.fmean(ours)
    usual = statistics.fmean(theirs)
    limit = max(LEAST_DRIFT, DRIFT_OVER_NOISE * usual)
    middle = statistics.fmean(ours + theirs)
    high, theirs_high = (sum(each > middle for each in means) for means in (ours, theirs))
    ok = mean <= limit or fisher(theirs_high, len(theirs), high, len(ours)) > alpha
    message = f"Their mean margin is {mean:.2g} nats, against {usual:.2g}."
    if not ok:
        message = (
            f"By token scores, the answers drift under load: their tokens trail the likeliest by"
            f" {mean:.2g} nats on average, against {usual:.2g} at batch {control.batch_size}."
        )
    return decide(ok, message, observed=mean, limit=limit, samples=len(ours))
