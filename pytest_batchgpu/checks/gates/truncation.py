"""Answers are whole, readable and as long as before: speed from less work is no gain."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.drops import WHOLE_ANSWERS, drop_in
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import EXAMPLES, Finding, Part
from pytest_batchgpu.checks.lengths import as_long_as_before
from pytest_batchgpu.checks.pairs import Pair, change_in, describe, has_pairs, pair_up
from pytest_batchgpu.checks.shares import (
    ShareLimit,
    share_in_stretches,
    share_within,
    thinking_advice,
)
from pytest_batchgpu.checks.verdicts import failed, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.answer import CUT_OFF
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.text import one_line

_NO_FINISH_REASON = "That no answer was cut off: the engine gives no finish reason."
_MORE_TOKENS = "Raise max_tokens. If the model thinks before it answers, you can turn that off."


@gate(
    tests=has_pairs,
    limits=["max_truncated", "max_unreadable", "max_length_change"],
    gathers=True,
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
    return judge_steps(stage, lambda step: _rules(stage, step))


def _rules(stage: StageEvidence, step: Step) -> Iterator[Part]:
    plain = step.unpadded
    if not (answered := plain.answered):
        yield failed("No request was answered, so there is no answer to measure.")
        return
    for rule in _share_limits(stage.limits, thinking_advice(step)):
        count = sum(map(bool, map(rule.counts, answered)))
        yield share_within(stage, plain, rule, count, len(answered))
        yield from share_in_stretches(plain, rule)
    if any(outcome.finish_reason is None for outcome in answered):
        yield skipped("Some answers have no finish reason.", _NO_FINISH_REASON)
    if pairs := [pair for pair in pair_up(stage, step) if pair.is_answered]:
        yield _more_cut_off(pairs, change_in(step, pairs))
    yield from as_long_as_before(stage, step)


def _more_cut_off(pairs: list[Pair], when: str) -> Finding:
    flags = [
        (p.after.record_id, not _is_cut_off(p.before), not _is_cut_off(p.after)) for p in pairs
    ]
    newly = [p.after for p in pairs if _is_cut_off(p.after) and not _is_cut_off(p.before)]
    examples = map(describe, newly[:EXAMPLES])
    found = drop_in(flags, share_name=WHOLE_ANSWERS, when=when, examples=examples, wants="pairs")
    return replace(found, is_quiet=True)


def _is_cut_off(outcome: Outcome) -> bool | None:
    return None if outcome.error else outcome.finish_reason == CUT_OFF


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
