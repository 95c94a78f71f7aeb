"""A larger batch, or a longer run, does not make answers wrong."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.pairs import (
    change_in,
    no_drop_between,
    pair_up,
    paired_ramp_steps,
    paired_tests,
    pairing,
)
from pytest_batchgpu.checks.stretches import bad_stretch, stretch_tests
from pytest_batchgpu.checks.table import alpha_of
from pytest_batchgpu.checks.verdicts import all_of, each_step, failed, skipped, within
from pytest_batchgpu.evidence.stage import StageEvidence, asked_stages
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stats import mcnemar


@gate(
    tests=lambda stage: paired_tests(stage) + stretch_tests(stage),
    limits=["min_identical"],
    rank=50,
)
def accuracy_drop(stage: StageEvidence) -> Verdict:
    """No more answers became wrong since their controls than harmless noise explains.

    A control is the record's own answer at its smallest batch size, and the test is McNemar's.
    At least ``min_identical`` of the texts are the same as their controls.
    """
    alpha = alpha_of(stage.run)
    verdict = each_step(stage, lambda step: all_of(_compare(stage, step, alpha)))
    if any(paired_ramp_steps(each.ahead) for each in asked_stages(stage.run)):
        return verdict
    if stage.limits.min_identical is not None:
        return failed("gates.min_identical needs a stage with a larger batch than an earlier one.")
    verdict.unproven.append("That the batch size changes no answer: no two sizes were compared.")
    return verdict


def _compare(stage: StageEvidence, step: Step, alpha: float) -> Iterator[Verdict]:
    pairs = pair_up(stage, step)
    if not pairs:
        yield skipped("None of these records has run at a smaller batch size.")
        return
    verdict = no_drop_between(pairs, alpha, change_in(step, pairs))
    if stage.is_last and step.kind is MAIN and stage.run.has_gold:
        seen = verdict.limit
        drop = f"A drop of under {seen * 100:.1f} points" if seen else "Even a large drop"
        verdict.unproven.append(
            f"That nothing is lost at batch {step.batch_size}. {drop} could have been missed."
        )
    yield verdict
    if step.kind.repeats_records:
        yield from _drop_in_a_stretch(stage, step, alpha)
    if (least := stage.limits.min_identical) is not None:
        yield from _identical(stage, step, least)


def _drop_in_a_stretch(stage: StageEvidence, step: Step, alpha: float) -> Iterator[Verdict]:
    pair = pairing(stage, step)

    def change(outcome: Outcome) -> int:
        found = pair(outcome)
        return found.after.good - found.before.good if found else 0

    def p_value(changes: list[int]) -> float:
        return mcnemar(lost=changes.count(-1), gained=changes.count(1))

    if stretch := bad_stretch(step, alpha, change, p_value):
        pairs = list(filter(None, map(pair, stretch.outcomes)))
        yield no_drop_between(pairs, stretch.alpha, stretch.when)


def _identical(stage: StageEvidence, step: Step, least: float) -> Iterator[Verdict]:
    first_lap = [outcome for outcome in step.outcomes if not outcome.lap]  # Later prompts differ.
    if pairs := list(filter(None, map(pairing(stage, step), first_lap))):
        same = sum(not p.after.error and p.before.text_hash == p.after.text_hash for p in pairs)
        what = "The share of identical texts"
        yield within(what, same / len(pairs), "min_identical", least, units.share, len(pairs))
