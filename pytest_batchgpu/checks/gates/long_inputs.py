"""The longest prompts are read whole, and answered as well in a full batch as on a quiet engine."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.drops import drop_between, share_name_of
from pytest_batchgpu.checks.findings import EXAMPLES, Finding, Part
from pytest_batchgpu.checks.gates.completeness import all_answered
from pytest_batchgpu.checks.gates.latency import blame_a_slow_harness, checks_the_tail
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.pairs import Pair, describe, pair_up
from pytest_batchgpu.checks.tail import no_gross_tail
from pytest_batchgpu.checks.verdicts import decide, failed, prefixed, skipped, within
from pytest_batchgpu.evidence.prompts import most_padded
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import REHEARSES
from pytest_batchgpu.plan.steps import LONG_CONTROL, LONG_INPUTS
from pytest_batchgpu.routes.answer import CUT_OFF
from pytest_batchgpu.routes.shortening import SHORTEST_CUT_TOKENS, allows_shortening
from pytest_batchgpu.stats import percentile

_MOST_CHARS_PER_TOKEN = 8
"""No tokenizer packs the filler tighter."""
_LEAST_COUNTED = 0.9
"""The share of the filler's expected tokens that the engine has to count."""
_ENOUGH_PADDED = 20
"""Fewer pairs cannot show even a loss of most answers."""
_MORE_TIME = "Raise long_inputs.time_budget."


@gate(
    requires=REHEARSES,
    steps=[LONG_INPUTS, LONG_CONTROL],
    tests=1,
    limits=["max_long_p99"],
    rank=80,
)
def long_inputs(stage: StageEvidence) -> Verdict:
    """A batch with the longest prompts is read and answered whole, and within ``max_long_p99``.

    Its answers are as good as their controls. A padded prompt's is its answer on a quiet engine.
    """
    step = stage.step(LONG_INPUTS.name)
    padding = stage.saved.padding
    padded = [outcome for outcome in step.outcomes if outcome.padded]
    quiet = stage.step(LONG_CONTROL.name) if padded and padding and padding.has_a_control else None
    # A short prompt may have to wait while the engine reads all the long ones.
    queue_s = padding.reading_s if padding else 0
    if quiet:
        queue_s = quiet.elapsed_s
    verdicts: list[Part] = [
        all_answered(stage, step),
        _in_time(stage, step, queue_s),
        *_read_whole(stage, step),
    ]
    # Typical records would dilute a drop in the few padded ones, so those are also tested alone.
    pairs = pair_up(stage, step)
    if pairs:
        verdicts.append(drop_between(pairs, "in a batch with the longest prompts"))
    if quiet:
        verdicts += [
            prefixed("With the padded prompts on a quiet engine", verdict)
            for verdict in (all_answered(stage, quiet), _in_time(stage, quiet, queue_s))
            if verdict.failed
        ]
        verdicts += _padded_answers(stage, [pair for pair in pairs if pair.after.padded])
        verdicts += _cost_of_padding(stage, quiet.outcomes, "even on a quiet engine")
    elif padded:
        verdicts.append(
            skipped("Too few prompts were padded to pair.", _too_few(stage, len(padded)))
        )
        verdicts += _cost_of_padding(stage, padded, "in a full batch")
    verdict = Judge.of(stage)(verdicts)
    summary = _what_ran(stage, step)
    verdict.message += f"\n{summary.message}"
    verdict.unproven += summary.unproven
    return verdict


def _in_time(stage: StageEvidence, step: Step, queue_s: float) -> Verdict:
    waits = [outcome.wait_s for outcome in step.outcomes]
    if not step.answered:
        return failed("No request was answered, so every latency is infinite.")
    if (limit := stage.limits.max_long_p99) is not None:
        p99 = percentile(waits, 99)
        verdict = within("p99 latency", p99, "max_long_p99", limit, units.duration, len(waits))
    elif checks_the_tail(step, stage.limits):
        verdict = no_gross_tail(step, stage.limits, queue_s)
    else:
        p99_text = units.duration(percentile(waits, 99))
        claim = f"That long prompts are quick enough: p99 is {p99_text}. Set gates.max_long_p99."
        return skipped(f"p99 latency is {p99_text}; gates.max_p99 does not apply here.", claim)
    return blame_a_slow_harness(verdict, step)


def _read_whole(stage: StageEvidence, step: Step) -> Iterator[Verdict]:
    """Fail if the engine counted far fewer tokens in a padded prompt than the padding added."""
    padding = stage.saved.padding
    measured = padding.chars_per_token if padding else None
    plain = {outcome.id: outcome for outcome in stage.main.answered}
    padded = [(plain[o.id], o) for o in step.answered if o.padded and o.id in plain]
    if allows_shortening(stage.run.fingerprint.sampling):
        return
    for before, after in padded:
        counted = after.prompt_tokens or 0
        if not (before.prompt_tokens and (measured or counted >= SHORTEST_CUT_TOKENS)):
            claim = "That long prompts are read whole: the engine does not count their tokens."
            yield skipped("The engine does not count prompt tokens.", claim)
            return
        added = (after.prompt_chars - before.prompt_chars) / (measured or _MOST_CHARS_PER_TOKEN)
        if counted - before.prompt_tokens < _LEAST_COUNTED * added - 8:
            sent = round(before.prompt_tokens + added)
            message = (
                f"The server cuts long prompts without saying so: id {after.id} had"
                f" {'about' if measured else 'at least'} {sent:,} tokens, and it counted"
                f" {counted:,}. Give it a larger context (Ollama: num_ctx), or set context_limit to"
                " the one that it has."
            )
            yield decide(False, message, observed=counted, limit=sent, samples=len(padded))
            return


def _padded_answers(stage: StageEvidence, pairs: list[Pair]) -> Iterator[Finding]:
    """Test both ways: the prompts are the same, so any difference is the engine's doing."""
    if not pairs:
        return
    found = drop_between(pairs, "when padded prompts ran in a full batch")
    are_few = len(pairs) < _ENOUGH_PADDED and stage.run.has_gold
    yield replace(found, unproven=[_too_few(stage, len(pairs))] if are_few else [])
    backwards = [Pair(after, before, size) for before, after, size in pairs]
    yield replace(drop_between(backwards, "when padded prompts ran by themselves"), is_quiet=True)


def _too_few(stage: StageEvidence, padded: int) -> str:
    is_all = padded >= most_padded(stage.main.batch_size)
    fix = "A larger batch has room for more." if is_all else _MORE_TIME
    return f"That a full batch does not harm answers to long prompts: {padded} ran. {fix}"


def _cost_of_padding(stage: StageEvidence, padded: list[Outcome], where: str) -> Iterator[Verdict]:
    """Say what padding itself cost. It fails only if no answer at all came whole and readable."""
    plain = {outcome.id: outcome for outcome in stage.main.outcomes}
    pairs = [(plain[each.id], each) for each in padded if each.id in plain]
    usable = [after for before, after in pairs if _is_usable(before)]
    if len(usable) >= 2 and not any(map(_is_usable, usable)):
        summary = (
            f"Every answer to a padded prompt was cut off or unreadable, {where}."
            " If your prompts are never so long, set context_limit or window.input."
        )
        yield failed("\n".join([summary, *map(describe, usable[:EXAMPLES])]))
    before, after = (sum(pair[side].good for pair in pairs) for side in (0, 1))
    if after < before:
        change = (
            f"{share_name_of(stage.run.has_gold)} went from {before} to {after} of {len(pairs)}"
            f" when prompts were padded, {where}. Healthy models do that too."
        )
        yield decide(True, change, unproven=[f"That the model copes with long prompts. {change}"])


def _is_usable(outcome: Outcome) -> bool:
    return outcome.answer is not None and outcome.finish_reason != CUT_OFF


def _what_ran(stage: StageEvidence, step: Step) -> Verdict:
    padding = stage.saved.padding
    context = stage.run.context_limit
    padded = sum(outcome.padded for outcome in step.outcomes)
    tokens = max((outcome.prompt_tokens or 0 for outcome in step.outcomes), default=0)
    chars = max((outcome.prompt_chars for outcome in step.outcomes), default=0)
    longest = f"{tokens:,} tokens" if tokens else f"{chars:,} characters"
    aimed = padding.aimed_tokens if padding else context
    aims_at_input = padding is not None and padding.aim == "real input"
    unproven = []
    if aimed is None:
        ran = "Only the longest real records ran, because the context limit is unknown"
        unproven.append("That prompts near the context limit work. Set context_limit.")
    elif padding and padding.affordable_tokens:
        ran = f"The time budget allowed padding towards {padding.affordable_tokens:,} tokens"
        if tokens < aimed:
            unproven.append(f"That prompts of over {longest}, up to {aimed:,}, work. {_MORE_TIME}")
    elif padded:
        ran = f"{padded} of {len(step.ids)} records were padded towards {aimed:,} tokens"
        ran += ", the longest in window.input" if aims_at_input else ""
    else:
        ran = "Only the longest real records ran, because there was no room to pad them"
    return skipped(f"{ran}; the longest prompt had {longest}.", *unproven)
