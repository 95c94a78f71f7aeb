"""The answers are the model's own. This needs no gold answers."""

from collections.abc import Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.compare import compare, compare_versions, keep_their_labels
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.divergence import divergence, unavailable
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.margins import (
    LEAST_MAX_MARGIN,
    Control,
    control_of,
    corrupt_records,
    drift,
)
from pytest_batchgpu.checks.measures.definition import Terms
from pytest_batchgpu.checks.pairs import (
    Pair,
    answers_in,
    change_in,
    has_pairs,
    noise_in,
    sampled_pairs,
)
from pytest_batchgpu.checks.sampling import as_asked
from pytest_batchgpu.checks.shares import is_judged_exactly
from pytest_batchgpu.checks.verdicts import caveat, failed, skipped
from pytest_batchgpu.evidence.answers import Answers, TextPair
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import ALWAYS, HAS_CONTROLS, NAMES_A_BASELINE
from pytest_batchgpu.plan.steps import MAIN


@gate(
    tests=lambda stage: has_pairs(stage) or stage.run.baseline is not None,
    limits={
        "max_margin": ALWAYS,
        "min_agreement": HAS_CONTROLS,
        "max_divergence": NAMES_A_BASELINE,
        "max_spoiled": NAMES_A_BASELINE,
    },
    gathers=True,
    rank=55,
)
def fidelity(stage: StageEvidence) -> Verdict:
    """Answers under load are the model's own: by token scores if there are any, and by their text.

    They are also those of the baseline's model.
    """

    def rules(step: Step) -> Iterator[Part]:
        if step.kind is MAIN and stage.run.baseline:
            yield from _against_the_baseline(stage, step)
        yield from _under_load(stage, step)

    return judge_steps(stage, rules)


def _against_the_baseline(stage: StageEvidence, main: Step) -> Iterator[Part]:
    """Compare the texts of every record that both runs have, and at stage 1 the probe's scores."""
    run = stage.run
    limits = stage.limits
    old = Answers.of_probe(run.baseline_probe, run.baseline_texts)
    new = Answers.of(stage, (each for each in main.outcomes if not each.lap))
    if not (shared := [new.outcomes[id_] for id_ in new.shared_with(old)]):
        why = "the baseline has no probe of these records beside it"
        yield unavailable(why, limits.max_divergence, limits.max_spoiled, limits.min_agreement)
        return
    if stage.number == 1 and run.baseline_probe and run.probe_margins:
        yield divergence(run.baseline_probe, run.probe_margins, limits.max_divergence)
    elif stage.number == 1 and (limits.max_divergence or not all(o.numbers for o in shared)):
        why = "only texts were compared, for want of the same model, or of token scores"
        yield unavailable(why, limits.max_divergence)

    def noise() -> list[TextPair]:
        """With gold answers a label may change for the better, so accuracy alone judges it."""
        controls, answers = answers_in(stage, [] if run.has_gold else sampled_pairs(stage, main))
        return answers.beside(controls)

    sides = [run.fingerprint, *([run.baseline.fingerprint] if run.baseline else [])]
    steady = keep_their_labels(sides, has_gold=run.has_gold)
    exact = is_judged_exactly(stage, main)
    yield from compare_versions(
        old, new, limits, labels_are_steady=steady, noise=noise, exact=exact
    )


def _by_token_scores(stage: StageEvidence, step: Step, control: Control) -> Iterator[Part]:
    yield from corrupt_records(step, control)
    yield drift(step, control)
    for kind in {each.by_logprobs for each in step.scores}:
        limit = control.max_worst[kind]
        if limit > (stage.limits.max_margin or max(LEAST_MAX_MARGIN.values())):
            claim = (
                f"That tokens under {limit:.3g} nats off are right: even {control.where}, most"
                " answers have one that is a sixth of that off. A noisy model does that, and so"
                " does a fault at every batch size."
            )
            yield caveat(claim)


def _under_load(stage: StageEvidence, step: Step) -> Iterator[Part]:
    is_scored = not step.kind.is_gathered and (step.scores or step.unchanged)
    control = control_of(stage, step) if is_scored else None
    sample = sampled_pairs(stage, step)
    is_settled = stage.is_last if step.kind is MAIN else not step.kind.in_ramp
    if control:
        yield from _by_token_scores(stage, step, control)
    if sample:
        yield from _by_content(stage, step, sample)
    if not (control or sample):
        claim = f"That the answers of the {step.label} are the model's own: they have no control."
        claims = [claim] if is_settled and not step.kind.is_gathered else []
        yield skipped("No smaller batch has run to compare with.", *claims)
    else:
        yield from map(caveat, _left_unscored(step))
    yield from as_asked(step.draws, at_the_smallest_batch=step.kind.in_ramp and control is None)
    texts = sum(not pair.before.numbers for pair in sample)
    needs_scores = texts or (sample and stage.limits.max_margin)
    if step.kind is MAIN and is_settled and control is None and needs_scores:
        yield _without_scores(stage, step, texts)


def _left_unscored(step: Step) -> Iterator[str]:
    if step.too_long:
        yield (
            f"That answers to long prompts have no wrong words: {step.too_long:,} in the"
            f" {step.label} were not scored, as that could run this server out of memory. vLLM 0.35"
            " and later is safe, unless its KV cache's size is set by hand."
        )
    if step.unscored:
        yield (
            f"That no answer of the {step.label} has a wrong word: the engine refused to score"
            f" {step.unscored:,}, or took too long."
        )


def _without_scores(stage: StageEvidence, main: Step, pairs: int) -> Verdict:
    why = "the requests sample or are constrained, and the engine gave no log probabilities"
    if not stage.run.scores_tokens:
        asked = stage.run.settings.fidelity.time_share
        why = "the engine cannot score given tokens" if asked else "fidelity.time_share is 0"
    elif any(step.unscored or step.too_long for step in stage.ramp_so_far):
        why = "the engine did not score them"
    if stage.limits.max_margin is not None:
        return failed(f"gates.max_margin cannot be checked, because {why}.")
    claim = (
        f"That answers at batch {main.batch_size} have no wrong words: {pairs:,} of"
        f" {main.records:,} were compared, and only by their text, because {why}."
    )
    return caveat(claim)


def _by_content(stage: StageEvidence, step: Step, pairs: Sequence[Pair]) -> Iterator[Part]:
    texts = [pair for pair in pairs if not pair.before.numbers]
    terms = Terms(
        when=change_in(step, pairs),
        labels_are_steady=not texts or stage.run.fingerprint.is_greedy,
        noise=lambda: noise_in(stage, step),
        min_agreement=stage.limits.min_agreement,
        exact=is_judged_exactly(stage, step) and (stage.is_last or 2 * len(pairs) >= step.records),
        needs_labels=step.kind is MAIN,
    )
    if any(pair.before.text_hash != pair.after.text_hash for pair in pairs) or not texts:
        return compare(*answers_in(stage, pairs), terms)
    summary = f"By their text, none of {units.count(len(pairs), 'answer')} changed {terms.when}."
    unchanged = Harm({0: len(pairs)}, is_paired=True)
    return iter([terms.of_bad_records(Finding(harm=unchanged, summary=summary))])
