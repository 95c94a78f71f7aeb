"""Enough answers are right."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.checks.breakdown import floors_met, subsets_of
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.shares import (
    ShareLimit,
    interval,
    share_in_stretches,
    share_within,
    thinking_advice,
)
from pytest_batchgpu.checks.verdicts import decide, needs_gold, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.text import abbreviate

DEFAULT_FLOOR = 0.1
"""Only a broken engine misses this."""
_FLOORS = ["min_accuracy", "min_field_accuracy", "min_class_accuracy"]


@gate(limits=_FLOORS, gathers=True, rank=40)
def accuracy(stage: StageEvidence) -> Verdict:
    """The share of right answers reaches ``min_accuracy``, in every step and stretch of a soak.

    So does each field and each class that has a floor of its own.
    """
    if stage.run.has_gold:
        return judge_steps(stage, lambda step: _above_floor(stage, step.unpadded))
    for setting in _FLOORS:
        if getattr(stage.limits, setting) is not None:
            return needs_gold(setting)
    return skipped(
        "The dataset has no gold answers; the truncation gate judges their format.",
        "That the answers are right: the dataset has no gold answers.",
    )


def floor_in(limits: Limits) -> float:
    """Return the share of records that have to be right."""
    if limits.min_accuracy is not None:
        return limits.min_accuracy
    # With many fields, a healthy model may get no record wholly right.
    return DEFAULT_FLOOR if limits.min_field_accuracy is None else 0.0


def _above_floor(stage: StageEvidence, step: Step) -> Iterator[Part]:
    if step.scored < 1:
        yield skipped(
            "Its records have no gold answers.",
            f"That the answers in the {step.name} step are right: window.input has no gold"
            " answers, so only their format and length were judged.",
        )
        return
    floor = floor_in(stage.limits)
    is_default = floor > 0 and stage.limits.min_accuracy is None
    name = f"the {'default ' if is_default else ''}floor of {units.share(floor)}"
    fix = thinking_advice(step) or _by_field(step)
    rule = ShareLimit("Accuracy", lambda o: o.correct, floor, name, is_floor=True, fix=fix)
    yield share_within(stage, step, rule, step.correct, step.scored)
    low, high = interval(step, step.correct, step.scored)
    if step.kind is MAIN and low < floor <= step.correct / step.scored:
        claim = (
            f"That accuracy reaches {units.share(floor)}: {step.scored:,} records leave"
            f" it between {units.share(low)} and {units.share(high)}."
        )
        doubt = "This is not yet proof: the interval reaches below the floor."
        yield decide(True, doubt, unproven=[claim] if stage.is_last else [])
    yield from share_in_stretches(step, rule)
    yield from floors_met(stage, step)


def _by_field(step: Step) -> str:
    fields = [f"{units.share(each.accuracy)} in {each.name}" for each in subsets_of(step, "field")]
    if len(fields) < 2:
        return ""
    return (
        f"That counts records with every field right. By field it is {abbreviate(fields, 8)}."
        " gates.min_field_accuracy puts floors on those in place of the default one."
    )
