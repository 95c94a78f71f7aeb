"""Judges a candidate's answers against the reference's, and tells a change from a loss."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.compare import compare_versions, keep_their_labels
from pytest_batchgpu.checks.divergence import divergence
from pytest_batchgpu.checks.drops import drop_between
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.margins import control_from, corrupt_records
from pytest_batchgpu.checks.pairs import Pair, pairing
from pytest_batchgpu.checks.verdicts import caveat, failed
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import SOAK
from pytest_batchgpu.settings.schema import Limits, Settings

_WHEN = "from the reference to this candidate"


class HarmlessChange(NamedTuple):
    short: str
    message: str
    allowed: bool


class Quality(NamedTuple):
    loss: Verdict
    """It fails if the answers are corrupt or less accurate."""
    change: HarmlessChange | None
    """If they differ from the reference's by more than its own noise."""


def judge_quality(old: StageEvidence, new: StageEvidence, settings: Settings) -> Quality:
    """Compare the last stage that each run has. Their records are the same, or the first ones."""
    judge = Judge.outside_a_stage(settings.limits, tests=2)
    pairs = _pairs(old.main.outcomes, new.main.outcomes)
    if not (answered := [pair for pair in pairs if pair.is_answered]):
        return Quality(failed("No evidence: no record has an answer from both."), None)
    steady = keep_their_labels(
        [old.run.fingerprint, new.run.fingerprint], has_gold=old.run.has_gold
    )
    accuracy = drop_between(pairs, _WHEN, bounded=True)
    if accuracy.margin:
        # A tuner picks the fastest of many, so a drop that may be over the margin is not let by.
        is_over = accuracy.harm.mean > accuracy.margin.size_in(settings.limits)
        most = units.points(accuracy.bound)
        claim = f"That it is as accurate as the reference: it may be up to {most} less so."
        accuracy = replace(accuracy, is_past_limit=is_over, unproven=[claim])
    before, after = (Answers.of(stage, stage.main.outcomes) for stage in (old, new))
    texts = compare_versions(before, after, settings.limits, labels_are_steady=steady, when=_WHEN)
    real = _on_the_real_input(old, new, settings.limits)
    loss = judge([accuracy, *texts, *real, *_corrupt_tokens(old, new)])
    probe = new.run.baseline_probe
    margins = new.run.probe_margins
    if probe and margins and (drift := judge([divergence(probe, margins, None)])).samples:
        loss.unproven += [claim.replace("baseline", "reference") for claim in drift.unproven]
        if drift.failed or not drift.unproven:
            return Quality(loss, _by_token_scores(drift, settings.tune.max_divergence))
    else:
        loss.unproven.append(
            "That its answers have no wrong words, and no small drift from the reference's: only"
            " their texts were compared, for want of the same model, or of token scores."
        )
    return Quality(loss, _by_text(old, new, answered, judge, settings.tune.max_changed))


def _pairs(before: Iterable[Outcome], after: Iterable[Outcome]) -> list[Pair]:
    controls = {outcome.id: outcome for outcome in before}
    return [Pair(controls[outcome.id], outcome, 0) for outcome in after if outcome.id in controls]


def _on_the_real_input(old: StageEvidence, new: StageEvidence, limits: Limits) -> Iterator[Part]:
    """Compare the soaks' texts. A setting can harm only prompts that are unlike the dataset's."""
    before, after = map(_first_lap_of_the_soak, (old, new))
    if old.run.real_input and after.shared_with(before):
        steady = keep_their_labels([old.run.fingerprint, new.run.fingerprint], has_gold=False)
        when = f"{_WHEN}, on window.input"
        yield from compare_versions(before, after, limits, labels_are_steady=steady, when=when)
        claim = (
            "That its answers to window.input have not drifted from the reference's: those were"
            " compared by their text alone."
        )
        yield caveat(claim)


def _first_lap_of_the_soak(stage: StageEvidence) -> Answers:
    soaks = [step for step in stage.steps if step.kind is SOAK]
    return Answers.of(stage, (each for soak in soaks for each in soak.outcomes if not each.lap))


def _corrupt_tokens(old: StageEvidence, new: StageEvidence) -> Iterator[Part]:
    """A fault at every batch size is in the candidate's own control too, so use the reference's."""
    steps = [step for step in new.ramp_so_far if step.scores]
    if control := control_from(old.ramp_so_far, old.limits.max_margin, "from the reference"):
        for step in steps:
            yield from (replace(each, is_claimed=False) for each in corrupt_records(step, control))


def _by_token_scores(drift: Verdict, allowed: float) -> HarmlessChange | None:
    if not (drift.failed and drift.observed):
        return None
    message = (
        f"Its answers have changed, with no loss seen: its divergence from the reference is"
        f" {drift.observed:.2g} nats, and noise explains {drift.limit:.2g}."
    )
    if not (ok := drift.observed <= allowed):
        message += f" To allow that, set tune.max_divergence = {2 * drift.observed:.2g}."
    return HarmlessChange(f"drift {drift.observed:.2g} nats", message, ok)


def _by_text(
    old: StageEvidence, new: StageEvidence, pairs: Sequence[Pair], judge: Judge, allowed: float
) -> HarmlessChange | None:
    """The noise is how often the reference changes its own answer to the same prompt."""
    own = [
        pair
        for step in old.steps
        for pair in map(pairing(old, step), step.answered)
        if pair and not pair.after.lap
    ]
    changed, own_changed = (
        sum(pair.before.text_hash != pair.after.text_hash for pair in each) for each in (pairs, own)
    )
    models = {(each.run.fingerprint.model, each.run.fingerprint.dtype) for each in (old, new)}
    found = Finding(
        harm=Harm.among(changed, len(pairs)), control=Harm.among(own_changed, len(own)), summary=""
    )
    is_noise = own and not judge([found]).failed
    if not changed or (is_noise and len(models) == 1):
        return None
    share = changed / len(pairs)
    message = (
        f"Its answers have changed, with no loss seen: {units.share(share)} of them differ from"
        f" the reference's, which itself changed {own_changed:,} of {len(own):,} when asked again."
    )
    if not (ok := share <= allowed):
        message += f' To allow that, set tune.max_changed = "{min(1, share + 0.1):.0%}".'
    return HarmlessChange(f"{units.share(share)} differ", message, ok)
