"""Answers are whole, readable and as long as before: speed from less work is no gain."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.lengths import as_long_as_before
from pytest_batchgpu.checks.pairs import change_in, describe, pair_up, paired_tests
from pytest_batchgpu.checks.shares import (
    ShareLimit,
    share_in_stretches,
    share_within,
    thinking_advice,
)
from pytest_batchgpu.checks.stretches import stretch_tests
from pytest_batchgpu.checks.table import alpha_of
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, failed, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stats import mcnemar
from pytest_batchgpu.text import one_line

_NO_FINISH_REASON = "That no answer was cut off: the engine gives no finish reason."
_MORE_TOKENS = "Raise max_tokens. If the model thinks before it answers, you can turn that off."
_RULES = 3
"""Cut-off answers, unreadable ones and length share the gate's one test of a soak's stretches."""


@gate(
    tests=lambda stage: min(1, paired_tests(stage)) + stretch_tests(stage),
    limits=["max_truncated", "max_unreadable", "max_length_change"],
    rank=60,
)
def truncation(stage: StageEvidence) -> Verdict:
    """Few answers are cut off or unreadable, and the server cuts no prompt.

    No more answers are cut off than their controls were, and their mean length is the same.
    """
    if cut := stage.run.cut_prompt:
        return failed(
            f"The server cuts long prompts without saying so. It counted {cut.tokens:,} tokens in"
            f" id {one_line(cut.id, 60)} ({cut.chars:,} characters), and no more when text was"
            " added. Give it a larger context (Ollama: num_ctx), or shorten the prompts."
        )
    return each_step(stage, lambda step: all_of(_judge_answers(stage, step)))


def _judge_answers(stage: StageEvidence, step: Step) -> Iterator[Verdict]:
    alpha = alpha_of(stage.run)
    plain = step.unpadded
    if not (answered := plain.answered):
        yield failed("No request was answered, so there is no answer to measure.")
        return
    for rule in _share_limits(stage.limits, thinking_advice(step)):
        count = sum(map(bool, map(rule.counts, answered)))
        yield share_within(stage, plain, rule, count, len(answered))
        yield from share_in_stretches(plain, rule, alpha / _RULES)
    if any(outcome.finish_reason is None for outcome in answered):
        yield skipped("Some answers have no finish reason.", _NO_FINISH_REASON)
    yield from _no_more_cut_off(stage, step, alpha / max(1, paired_tests(stage)))
    yield from as_long_as_before(stage, step, alpha / _RULES)


def _no_more_cut_off(stage: StageEvidence, step: Step, alpha: float) -> Iterator[Verdict]:
    """Yield a failure if more answers became cut off than noise explains, by McNemar's test."""
    pairs = [pair for pair in pair_up(stage, step) if not (pair.before.error or pair.after.error)]
    newly = [after for before, after, _ in pairs if _is_cut_off(after) and not _is_cut_off(before)]
    before = sum(bool(_is_cut_off(pair.before)) for pair in pairs)
    after = sum(bool(_is_cut_off(pair.after)) for pair in pairs)
    mended = before + len(newly) - after
    if mcnemar(len(newly), mended) <= alpha:
        summary = (
            f"The share of answers cut off rose from {units.share(before / len(pairs))} to"
            f" {units.share(after / len(pairs))} {change_in(step, pairs)}, on the same"
            f" {units.count(len(pairs), 'record')}. {len(newly):,} became cut off and {mended:,}"
            " became whole, which is more than harmless noise explains."
        )
        message = "\n".join([summary, *map(describe, newly[:3])])
        yield decide(False, message, observed=(after - before) / len(pairs), samples=len(pairs))


def _is_cut_off(outcome: Outcome) -> bool | None:
    return None if outcome.error else outcome.finish_reason == "length"


def _is_unreadable(outcome: Outcome) -> bool | None:
    return None if outcome.error else outcome.answer is None and not _is_cut_off(outcome)


def _share_limits(limits: Limits, thinking: str) -> Iterator[ShareLimit]:
    for what, counts, setting, fix in [
        ("cut off", _is_cut_off, "max_truncated", thinking or _MORE_TOKENS),
        ("unreadable", _is_unreadable, "max_unreadable", "Check the prompt and the scorer."),
    ]:
        limit = getattr(limits, setting)
        name = f"gates.{setting} = {units.share(limit)}"
        yield ShareLimit(f"The share of answers {what}", counts, limit, name, fix=fix)
