"""Measures a step by token scores: for rare corrupt records, and for a broad drift.

Healthy models differ too much in their noise for a fixed limit, and a mixture of experts has single
tokens that look corrupt. So every measure is against the scores of answers from smaller batches.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import RARE, Harm
from pytest_batchgpu.checks.findings import EXAMPLES, Finding, Part
from pytest_batchgpu.checks.pairs import control_steps
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.stats import wilson
from pytest_batchgpu.text import one_line

LEAST_MAX_MARGIN = {False: 3.0, True: 1.0}
"""For plain greedy answers, and for those scored by their log probabilities."""
_WORST_OVER_NOISE = 6
_LEAST_ASTRAY = 0.05
_NEAR_TIE = 0.5
"""Rounding flips a greedy choice that is this close. One such flip is most of a label's mean."""
_LEAST_DRIFT = 0.002
"""A mean margin up to this is never a drift. A control's can be exactly zero."""
_DRIFT_OVER_NOISE = 3
_DRIFT_CAP = 4
_LEAST_CONTROLS = 4


class Control(NamedTuple):
    scores: Sequence[Scored]
    """Each has its record's id."""
    where: str
    """Such as "at batch 10"."""
    max_worst: dict[bool, float]
    max_mean: dict[bool, float]
    """By ``by_logprobs``. Both are well over the median, which spikes do not move."""

    @classmethod
    def of(cls, scores: Sequence[Scored], where: str, floor: float | None) -> Self:
        max_worst = {}
        max_mean = {}
        for kind, least in LEAST_MAX_MARGIN.items():
            alike = [each for each in scores if each.by_logprobs == kind] or scores
            worst = statistics.median(each.worst for each in alike)
            mean = statistics.median(each.mean for each in alike)
            max_worst[kind] = max(floor or least, _WORST_OVER_NOISE * worst)
            max_mean[kind] = max(_LEAST_ASTRAY * (floor or least) / least, _DRIFT_OVER_NOISE * mean)
        return cls(scores, where, max_worst, max_mean)

    def has_a_far_token(self, scored: Scored) -> bool:
        return scored.worst > self.max_worst[scored.by_logprobs]

    def is_astray(self, scored: Scored) -> bool:
        has_only_near_ties = not scored.by_logprobs and scored.worst <= _NEAR_TIE
        return scored.mean > self.max_mean[scored.by_logprobs] and not has_only_near_ties

    def flags(self, scored: Scored) -> bool:
        return self.has_a_far_token(scored) or self.is_astray(scored)


def control_of(stage: StageEvidence, step: Step) -> Control | None:
    """Return the scores at smaller batch sizes, or for a step outside the ramp, at its own too."""
    steps = control_steps(stage, step)
    smaller = [each for each in steps if each.batch_size < step.batch_size and each.scores]
    if not (smaller or step.kind.in_ramp):
        smaller = [each for each in steps if each.batch_size == steps[0].batch_size]
    return control_from(smaller, stage.limits.max_margin)


def control_from(steps: Sequence[Step], floor: float | None, where: str = "") -> Control | None:
    scores = [scored for step in steps for scored in _by_record(step)]
    sizes = " or ".join(map(str, sorted({step.batch_size for step in steps})))
    is_enough = len(scores) >= _LEAST_CONTROLS
    return Control.of(scores, where or f"at batch {sizes}", floor) if is_enough else None


def _by_record(step: Step) -> list[Scored]:
    record_of = {outcome.id: outcome.record_id for outcome in step.outcomes if outcome.lap}
    return [structs.replace(each, id=record_of.get(each.id, each.id)) for each in step.scores]


def corrupt_records(step: Step, control: Control) -> Iterator[Finding]:
    """Count the answers with a token far off, and those that are off throughout."""
    limit = max(control.max_worst[each.by_logprobs] for each in step.scores or control.scores)
    yield _more_than_the_controls(
        step, control, control.has_a_far_token, f"have a token that is over {limit:.3g} nats off"
    )
    if any(map(control.is_astray, step.scores)):
        yield _more_than_the_controls(step, control, control.is_astray, "are off throughout")


def _more_than_the_controls(
    step: Step, control: Control, is_flagged: Callable[[Scored], bool], what: str
) -> Finding:
    ours, theirs = ([*filter(is_flagged, each)] for each in (_by_record(step), control.scores))
    # A prompt that is flagged at any load says nothing about the load.
    both = {each.id for each in ours} & {each.id for each in theirs}
    corrupt = sorted((each for each in ours if each.id not in both), key=lambda each: -each.worst)
    total = len(step.scores) + step.unchanged
    controls = len(control.scores)
    # Those that coincide by chance stay. Without them, the smaller side would lose a larger share.
    by_chance = min(len(both), round(len(ours) * len(theirs) / max(1, total)))
    in_control = sum(each.id not in both for each in theirs) + by_chance
    harm = Harm.among(len(corrupt) + by_chance, total)
    examples = [f"  id {one_line(s.id, 60)}, {s.worst:.3g} nats: {s.excerpt}" for s in corrupt]
    claim = (
        f"That no answer is corrupt: {len(ours):,} of {total:,} in the {step.label} look it, and so"
        f" do {len(theirs):,} of {controls:,} {control.where}. A mixture of experts does that, and"
        " so does a fault at every batch size."
    )
    return Finding(
        harm=harm,
        control=Harm.among(in_control, controls),
        tolerance=RARE,
        summary=(
            f"By token scores, {len(ours):,} of {units.count(total, 'answer')} {what}, against"
            f" {len(theirs):,} of {controls:,} {control.where}."
        ),
        details=["These answers are corrupt:", *examples[:EXAMPLES]]
        if corrupt
        else ["To score more answers, raise fidelity.time_share."],
        margin=BAD_RECORDS,
        wider_bound=max(harm.most() - wilson(in_control, controls)[0], Harm.among(0, total).most()),
        wants="controls" if corrupt else "scores",
        unproven=[claim] if ours else [],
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
        f"By token scores, the answers drift under load: their tokens are {mean:.2g} nats off on"
        f" average, against {usual:.2g} {control.where}."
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
    cap = _DRIFT_CAP * limit
    return Harm(Counter(min(1, mean / cap) for mean in means)), limit / _DRIFT_OVER_NOISE / cap
