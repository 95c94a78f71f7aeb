"""Every answer is sound by itself. An engine can be equally wrong at every batch size."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.analysis.census import A_FEW, Census, shares_line
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.shares import ShareLimit, share_in_stretches, share_within
from pytest_batchgpu.checks.verdicts import decide, failed, skipped
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.text import one_line

_IF_USUAL = "If the model does that on a quiet engine too, change its prompt or raise the limit."


@gate(limits=["max_bad_records", "max_same_answer"], gathers=True, rank=35)
def answers(stage: StageEvidence) -> Verdict:
    """At most ``max_bad_records`` of the answers loop or have broken characters.

    Different prompts, samples and adapters get different answers, and most are no refusals.
    """
    return judge_steps(stage, lambda step: _rules(stage, step.unpadded))


def census_of(step: Step) -> Census:
    """A later lap's tag makes no new prompt, and a right answer may be the same for many."""
    census = Census()
    for outcome in step.answered:
        if (marks := outcome.marks) and not outcome.lap:
            if outcome.correct:
                marks = structs.replace(marks, is_prose=False, is_a_refusal=False)
            census.add(marks, outcome.asked_model)
    return census


def _rules(stage: StageEvidence, step: Step) -> Iterator[Part]:
    if not step.answered:
        yield failed("No request was answered, so there is no answer to look at.")
        return
    if not (texts := [each for each in step.answered if each.marks]):
        yield skipped("The answers are numbers, which the fidelity gate judges.")
        return
    limit = BAD_RECORDS.size_in(stage.limits)
    rule = ShareLimit(
        "The share of answers that loop or have broken characters",
        lambda outcome: outcome.marks.flaw is not None if outcome.marks else None,
        limit,
        f"gates.max_bad_records = {units.share(limit)}",
        fix=_IF_USUAL,
        describe=_describe,
    )
    count = sum(map(bool, map(rule.counts, texts)))
    found = share_within(stage, step, rule, count, len(texts))
    if stage.limits.max_bad_records is None and count < min(A_FEW, len(texts)):
        found = replace(found, is_past_limit=False, is_near_limit=False)
    yield replace(found, margin=BAD_RECORDS)
    yield from share_in_stretches(step, rule)
    census = census_of(step)
    example = _describe(texts[len(texts) // 2])
    yield from (failed(f"{fault}\n{example}") for fault in census.sameness(stage.limits))
    yield decide(True, shares_line(census.refusal_share, census.commonest_share))


def _describe(outcome: Outcome) -> str:
    flaw = f" has {outcome.marks.flaw}" if outcome.marks and outcome.marks.flaw else ""
    return f'  id {one_line(outcome.id, 60)}{flaw}: "...{one_line(outcome.ending)}"'
