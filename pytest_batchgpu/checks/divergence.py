"""Measures a run against its baseline's probe: whether the model has changed, for good or ill."""

import statistics
from collections.abc import Mapping, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.margins import drift_limit, drifted
from pytest_batchgpu.checks.verdicts import decide, failed, skipped
from pytest_batchgpu.evidence.margins import CLIP
from pytest_batchgpu.evidence.probe import Probe
from pytest_batchgpu.evidence.verdict import Verdict

_NEAR_TIE = 0.26
"""A baseline's larger margins come from sampling, a penalty or a grammar, and are not its noise."""
_FEW_TOKENS = 500
_UNCHANGED = "That the model is unchanged since the baseline"


def unavailable(why: str, *limits: float | None) -> Verdict:
    """Fail if any of the ``limits`` that needed the comparison is set."""
    if any(limit is not None for limit in limits):
        return failed(f"A limit on changes since the baseline cannot be checked: {why}.")
    return skipped(f"Against the baseline, {why}.", f"{_UNCHANGED}: {why}.")


def divergence(probe: Probe, margins: Mapping[str, Sequence[float]], asked: float | None) -> Part:
    """Measure our mean margin on the tokens that the baseline found likeliest."""
    answers = [answer for answer in probe.answers if answer.id in margins]
    noise = statistics.fmean(m if m < _NEAR_TIE else 0 for each in answers for m in each.margins)
    records = [
        [min(new, CLIP) for old, new in zip(a.margins, margins[a.id], strict=True) if old == 0]
        for a in answers
    ]
    if not (tokens := sum(map(len, records))):
        return unavailable("its answers have no likeliest token", asked)
    mean = sum(map(sum, records)) / tokens
    limit = asked or drift_limit(noise)
    figures = (
        f"on {units.count(tokens, 'token')} that the baseline found likeliest, this engine's mean"
        f" margin is {mean:.2g} nats. The baseline's own noise is {noise:.2g}, and the limit"
        f" is {limit:.2g}."
    )
    if mean <= limit:
        few = (
            f"{_UNCHANGED}: its probe has only {units.count(tokens, 'token')} to compare, which can"
            " hide a change of weights."
        )
        return decide(
            True,
            f"By token scores, {figures}",
            observed=mean,
            limit=limit,
            samples=len(answers),
            unproven=[few] if tokens < _FEW_TOKENS else [],
        )
    harm, tolerance = drifted(map(statistics.fmean, filter(None, records)), limit)
    advice = (
        "The model has changed since the baseline. That does not say whether it is worse. Look at"
        " its weights, precision, RoPE, chat template and prompt. If the change is meant, set"
        f" gates.max_divergence = {2 * mean:.2g} for one run."
    )
    return Finding(
        harm=harm,
        tolerance=tolerance,
        summary=f"By token scores, {figures}",
        details=[advice],
        is_past_limit=asked is not None,
        observed=mean,
        limit=limit,
        unproven=[f"{_UNCHANGED}: {figures}"],
    )
