"""A larger batch, or a longer run, does not make answers wrong."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.drops import drop_between
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.pairs import change_in, has_pairs, pair_up, pairing
from pytest_batchgpu.checks.stretches import in_stretches
from pytest_batchgpu.checks.verdicts import needs_gold, skipped, within
from pytest_batchgpu.evidence.stage import StageEvidence, asked_stages
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import HAS_A_LARGER_BATCH, HAS_CONTROLS


@gate(
    tests=has_pairs,
    limits={"min_identical": HAS_A_LARGER_BATCH, "max_accuracy_drop": HAS_CONTROLS},
    gathers=True,
    rank=50,
)
def accuracy_drop(stage: StageEvidence) -> Verdict:
    """Accuracy has not fallen since the controls, and a drop of ``max_accuracy_drop`` is ruled out.

    A control is the record's own answer at its smallest batch size. At least ``min_identical`` of
    the texts are the same as their controls.
    """
    if stage.limits.max_accuracy_drop is not None and not stage.run.has_gold:
        return needs_gold("max_accuracy_drop")
    verdict = judge_steps(stage, lambda step: _compare(stage, step))
    if any(each.ahead.has_a_larger_batch for each in asked_stages(stage.run)):
        return verdict
    verdict.unproven.append("That the batch size changes no answer: no two sizes were compared.")
    return verdict


def _compare(stage: StageEvidence, step: Step) -> Iterator[Part]:
    pairs = pair_up(stage, step)
    if not pairs:
        yield skipped("None of these records has run at a smaller batch size.")
        return
    yield drop_between(pairs, change_in(step, pairs), bounded=True)
    yield from in_stretches(step, pairing(stage, step), drop_between)
    if (least := stage.limits.min_identical) is not None:
        yield from _identical(stage, step, least)


def _identical(stage: StageEvidence, step: Step, least: float) -> Iterator[Verdict]:
    first_lap = [outcome for outcome in step.outcomes if not outcome.lap]  # Later prompts differ.
    if pairs := list(filter(None, map(pairing(stage, step), first_lap))):
        same = sum(not p.after.error and p.before.text_hash == p.after.text_hash for p in pairs)
        what = "The share of identical texts"
        yield within(what, same / len(pairs), "min_identical", least, units.share, len(pairs))
