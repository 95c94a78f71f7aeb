"""Measures a step by token scores: for rare corrupt records, and for a broad drift.

Healthy models differ too much in their noise for a fixed limit. So both measures are against the
control, which is the scores of the answers from the smallest batch.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import RARE, Harm
from pytest_batchgpu.checks.findings import BAD_RECORDS, Finding, Part
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.stats import percentile
from pytest_batchgpu.text import one_line

DEFAULT_MAX_MARGIN = 3.0
_LEAST_DRIFT = 0.002
"""A mean margin up to this is never a drift. A control's can be exactly zero."""
_DRIFT_OVER_NOISE = 3
_FAR_OVER_NOISE = 4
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
        limit = max(floor or DEFAULT_MAX_MARGIN, _FAR_OVER_NOISE * usual)
        return cls(scores, batch_size, max(limit, 2 * worsts[-1]) if worsts[-1] <= limit else limit)


def control_of(stage: StageEvidence) -> Control | None:
    size = min(step.batch_size for step in (stage.main, *stage.ramp_so_far))
    scores = {s.id: s for step in stage.ramp_so_far if step.batch_size == size for s in step.scores}
    if len(scores) < _LEAST_CONTROLS:
        return None
    return Control.of(list(scores.values()), size, stage.limits.max_margin)


def corrupt_records(step: Step, control: Control, whose: str = "") -> Finding:
    """``whose`` names the engine of the ``control``, if that is not the step's own."""
    total = len(step.scores) + step.unchanged
    limit = control.max_margin
    corrupt = sorted((s for s in step.scores if s.worst > limit), key=lambda s: -s.worst)
    in_control = Harm.among(sum(s.worst > limit for s in control.scores), len(control.scores))
    claim = f"That no answer is corrupt: {len(corrupt):,} of {total:,} in the {step.label} look it."
    examples = (f"  id {one_line(s.id, 60)}, {s.worst:.3g} nats: {s.excerpt}" for s in corrupt)
    return Finding(
        harm=Harm.among(len(corrupt), total),
        tolerance=RARE if in_control.is_flat else in_control.most(),
        summary=(
            f"By token scores, {len(corrupt):,} of {units.count(total, 'answer')} have a token over"
            f" {limit:.3g} nats behind the likeliest, against {in_control.total:,.0f} of"
            f" {in_control.records:,}"
            f" {f'from {whose}' if whose else f'at batch {control.batch_size}'}."
        ),
        details=[
            f"{'This engine' if whose else 'The load'} corrupts answers:",
            *list(examples)[:_EXAMPLES],
        ]
        if corrupt
        else ["To score more answers, raise fidelity.time_share."],
        margin=None if whose else BAD_RECORDS,
        wants="scores",
        unproven=[claim] if corrupt else [],
    )


def drift(step: Step, control: Control) -> Part:
    """Unchanged answers were not scored, and count as zero, which can only understate a drift."""
    ours = [each.mean for each in step.scores] + [0.0] * step.unchanged
    mean = statistics.fmean(ours)
    usual = statistics.fmean(each.mean for each in control.scores)
    limit = drift_limit(usual)
    if mean <= limit:
        message = f"Their mean margin is {mean:.2g} nats, against {usual:.2g}."
        return decide(True, message, observed=mean, limit=limit, samples=len(ours))
    harm, tolerance = drifted(ours, limit)
    summary = (
        f"By token scores, the answers drift under load: their tokens trail the likeliest by"
        f" {mean:.2g} nats on average, against {usual:.2g} at batch {control.batch_size}."
    )
    return Finding(
        harm=harm, tolerance=tolerance, summary=summary, wants="scores", observed=mean, limit=limit
    )


def drift_limit(noise: float) -> float:
    return max(_LEAST_DRIFT, _DRIFT_OVER_NOISE * noise)


def drifted(means: Iterable[float], limit: float) -> tuple[Harm, float]:
    """Return the harm in records' mean margins, and its tolerance: the most noise under ``limit``.

    Each record's is capped, so that a few cannot decide it.
    """
    cap = _FAR_OVER_NOISE * limit
    return Harm(Counter(min(1, mean / cap) for mean in means)), limit / _DRIFT_OVER_NOISE / cap
