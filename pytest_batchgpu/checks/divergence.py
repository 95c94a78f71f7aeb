"""Judges a run against its baseline's probe: whether the model has changed, for good or ill."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.checks.compare import compare_versions
from pytest_batchgpu.checks.margins import DRIFT_OVER_NOISE, LEAST_DRIFT
from pytest_batchgpu.checks.verdicts import all_of, decide, failed, skipped
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.margins import CLIP
from pytest_batchgpu.evidence.probe import Probe
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.settings.schema import Limits

_NEAR_TIE = 0.26
"""A baseline's larger margins come from sampling, a penalty or a grammar, and are not its noise."""
_RESAMPLES = 20_000
_FEW_TOKENS = 500


def against_the_probe(stage: StageEvidence, alpha: float) -> Verdict:
    return all_of(_verdicts(stage, alpha / 2))


def _verdicts(stage: StageEvidence, alpha: float) -> Iterator[Verdict]:
    run = stage.run
    limits = stage.limits
    probe = stage.run.baseline_probe
    old = Answers.of_probe(probe)
    new = Answers.of(stage, stage.main.outcomes)
    shared = [new.outcomes[id_] for id_ in new.shared_with(old)]
    if not (probe and shared):
        why = "the baseline has no probe of these records beside it"
        yield _unavailable(why, limits.max_divergence is not None or limits.max_spoiled is not None)
        return
    if run.probe_margins:
        yield no_divergence(probe, run.probe_margins, limits, alpha)
    elif limits.max_divergence is not None or not all(each.numbers for each in shared):
        why = "only texts were compared, for want of the same model, or of token scores"
        yield _unavailable(why, limits.max_divergence is not None)
    sides = [run.fingerprint, *([run.baseline.fingerprint] if run.baseline else [])]
    steady = not run.has_gold and all(each.is_greedy for each in sides)
    yield compare_versions(old, new, limits, alpha, labels_are_steady=steady)


def _unavailable(why: str, has_a_limit: bool) -> Verdict:
    if has_a_limit:
        return failed(f"A limit on changes since the baseline cannot be checked: {why}.")
    claim = f"That the model is unchanged since the baseline: {why}."
    return skipped(f"Against the baseline, {why}.", claim)


def no_divergence(
    probe: Probe, margins: Mapping[str, Sequence[float]], limits: Limits, alpha: float
) -> Verdict:
    """Judge the divergence: our mean margin on the tokens that the baseline found likeliest."""
    answers = [answer for answer in probe.answers if answer.id in margins]
    noise = statistics.fmean(m if m < _NEAR_TIE else 0 for each in answers for m in each.margins)
    records = [
        [min(new, CLIP) for old, new in zip(a.margins, margins[a.id], strict=True) if old == 0]
        for a in answers
    ]
    if not (tokens := sum(map(len, records))):
        return _unavailable(
            "its answers have no likeliest token", limits.max_divergence is not None
        )
    divergence = sum(map(sum, records)) / tokens
    limit = limits.max_divergence or max(LEAST_DRIFT, DRIFT_OVER_NOISE * noise)
    ok = divergence <= limit or not _is_surely_above(records, noise, alpha)
    figures = (
        f"on {units.count(tokens, 'token')} that the baseline found likeliest, this engine's mean"
        f" margin is {divergence:.2g} nats. The baseline's own noise is {noise:.2g}, and the limit"
        f" is {limit:.2g}."
    )
    message = f"By token scores, {figures}"
    if not ok:
        message = (
            f"The model has changed since the baseline: {figures} That does not say whether it is"
            " worse. Look at its weights, precision, RoPE, chat template and prompt. If the change"
            f" is meant, set gates.max_divergence = {2 * divergence:.2g} for one run."
        )
    verdict = decide(ok, message, observed=divergence, limit=limit, samples=len(answers))
    if ok and divergence > limit:
        verdict.unproven.append(
            f"That the model is unchanged since the baseline: {figures} Too few records show it."
        )
    elif ok and tokens < _FEW_TOKENS:
        verdict.unproven.append(
            "That the model is unchanged since the baseline: its probe has only"
            f" {units.count(tokens, 'token')} to compare, which can hide a change of weights."
        )
    return verdict


def _is_surely_above(records: Sequence[Sequence[float]], noise: float, alpha: float) -> bool:
    """Resample whole records, because the tokens of one answer rise and fall together."""
    excess = [sum(margins) - noise * len(margins) for margins in records]
    draw = random.Random(0).choices
    doubts = sum(sum(draw(excess, k=len(excess))) <= 0 for _ in range(_RESAMPLES))
    return doubts <= alpha * _RESAMPLES
