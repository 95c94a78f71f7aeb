"""The answers are the model's own. This needs no gold answers."""

from collections.abc import Sequence

from pytest_batchgpu import units
from pytest_batchgpu.checks.compare import compare
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.divergence import against_the_probe
from pytest_batchgpu.checks.margins import DEFAULT_MAX_MARGIN, Control, by_token_scores, control_of
from pytest_batchgpu.checks.measures.definition import Terms
from pytest_batchgpu.checks.measures.labels import NO_LABELS
from pytest_batchgpu.checks.pairs import (
    Pair,
    answers_in,
    change_in,
    paired_ramp_steps,
    paired_tests,
    sampled_pairs,
)
from pytest_batchgpu.checks.shares import is_judged_exactly
from pytest_batchgpu.checks.table import alpha_of
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, failed, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import ALWAYS, NAMES_A_BASELINE, Condition
from pytest_batchgpu.plan.steps import MAIN

_TESTS_IN_A_STEP = 4
"""Corrupt records, drift, spoiled texts, and labels that agree only by chance."""


def _has_a_probe_to_judge(stage: StageEvidence) -> bool:
    return stage.number == 1 and stage.run.baseline is not None


_PAIRS = Condition(
    lambda stage: paired_ramp_steps(stage) > 0, "no stage has a larger batch than an earlier one."
)


@gate(
    tests=lambda stage: (
        (stage.number > 1 or paired_tests(stage) > 0) + _has_a_probe_to_judge(stage)
    ),
    limits={
        "max_margin": ALWAYS,
        "min_agreement": _PAIRS,
        "max_divergence": NAMES_A_BASELINE,
        "max_spoiled": NAMES_A_BASELINE,
    },
    rank=55,
)
def fidelity(stage: StageEvidence) -> Verdict:
    """Answers under load are the model's own: by token scores if there are any, and by their text.

    At the first stage, the model is also the baseline's.
    """
    control = control_of(stage)
    level = level_at(stage)
    under_load = each_step(stage, lambda step: _judge(stage, step, control, level))
    if control and control.max_margin > (stage.limits.max_margin or DEFAULT_MAX_MARGIN):
        under_load.unproven.append(
            f"That tokens under {control.max_margin:.3g} nats behind the likeliest are right: even"
            f" at batch {control.batch_size}, some trail by a quarter of that or more. A penalty in"
            " the model's defaults does that, and so does a fault at every batch size."
        )
    if _has_a_probe_to_judge(stage):
        return all_of([against_the_probe(stage, alpha_of(stage.run)), under_load])
    return under_load


def level_at(stage: StageEvidence) -> float:
    """Split the stage's one share of the false-alarm budget over all its tests under load."""
    return alpha_of(stage.run) / len(stage.steps) / _TESTS_IN_A_STEP


def _judge(stage: StageEvidence, step: Step, control: Control | None, alpha: float) -> Verdict:
    is_control = control and step.kind.in_ramp and step.batch_size == control.batch_size
    scored = bool(step.scores or step.unchanged) and not is_control
    by_tokens = [by_token_scores(step, control, alpha)] if control and scored else []
    sample = sampled_pairs(stage, step)
    pairs = [pair for pair in sample if not pair.before.numbers]
    by_text = [_by_content(stage, step, sample, alpha)] if sample else []
    settles_it = stage.is_last if step.kind is MAIN else not step.kind.in_ramp
    if sample and not pairs and stage.limits.min_agreement is not None:
        by_text.append(failed(NO_LABELS))
    if not (by_tokens or by_text):
        claim = f"That the answers of the {step.label} are the model's own: they have no control."
        verdict = skipped("No smaller batch has run to compare with.")
        if settles_it:
            verdict.unproven.append(claim)
        return verdict
    verdict = all_of(by_tokens + by_text)
    if step.unscored:
        verdict.unproven.append(
            f"That no answer of the {step.label} has a wrong word: the engine refused to score"
            f" {step.unscored:,}, or took too long."
        )
    if step.kind is MAIN and settles_it:
        if not by_tokens and (pairs or stage.limits.max_margin is not None):
            return _without_scores(stage, verdict, len(pairs))
        verdict.unproven.append(_least_corruption(step, [*by_tokens, *by_text][0]))
    return verdict


def _least_corruption(main: Step, finest: Verdict) -> str:
    share = f"under {units.share(finest.limit)} of" if finest.limit else "even most"
    return (
        f"That no record is corrupt at batch {main.batch_size}."
        f" Corruption of {share} records could have been missed."
    )


def _without_scores(stage: StageEvidence, by_text: Verdict, pairs: int) -> Verdict:
    main = stage.main
    why = "the requests sample, or limit their tokens' choice"
    if not stage.run.scores_tokens:
        asked = stage.run.settings.fidelity.time_share
        why = "the engine cannot score given tokens" if asked else "fidelity.time_share is 0"
    elif any(step.unscored for step in stage.ramp_so_far):
        why = "the engine did not score them"
    if stage.limits.max_margin is not None:
        return all_of([by_text, failed(f"gates.max_margin cannot be checked, because {why}.")])
    by_text.unproven.append(
        f"That answers at batch {main.batch_size} have no wrong words: {pairs:,} of"
        f" {len(main.ids):,} were compared, and only by their text, because {why}."
    )
    return by_text


def _by_content(stage: StageEvidence, step: Step, pairs: Sequence[Pair], alpha: float) -> Verdict:
    when = change_in(step, pairs)
    texts = [pair for pair in pairs if not pair.before.numbers]
    is_unchanged = all(pair.before.text_hash == pair.after.text_hash for pair in pairs)
    if is_unchanged and len(texts) == len(pairs):
        message = f"By their text, none of {units.count(len(pairs), 'answer')} changed {when}."
        return decide(True, message, observed=0, samples=len(pairs))
    hides_thought = any(p.before.output_length > p.before.output_chars + 4 for p in texts)
    terms = Terms(
        when=when,
        alpha=alpha,
        labels_are_steady=stage.run.fingerprint.is_greedy and not hides_thought,
        min_agreement=stage.limits.min_agreement,
        exact=is_judged_exactly(stage, step) and len(texts) >= len(step.ids) / 2,
        needs_labels=step.kind is MAIN,
    )
    return compare(*answers_in(stage, pairs), terms)
