"""The answers come from the model under test, and were written for this step."""

import statistics
from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.pairs import pairing
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, failed
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.models import ModelName
from pytest_batchgpu.text import abbreviate, one_line

_FAR_FASTER = 4
_TOO_QUICK_TO_TELL_S = 0.04
_MAX_REPLAYED = 0.2
"""A healthy engine's first few records can be far faster, because they meet no queue."""
_LEAST_REPLAYED = 5

_Source = tuple[int | None, str | None]
"""A replica, and the model that was asked of it if requests choose their own."""


@gate(rank=25)
def origin(stage: StageEvidence) -> Verdict:
    """Every reply names the model that was asked, in one way, and none is a replay from a cache.

    A replay has its control's text, in under a quarter of the time, at no smaller a batch size.
    """
    first = _first_names(stage)
    verdict = each_step(stage, lambda step: all_of(_judge(stage, step, first)))
    run = stage.run
    usual = run.fingerprint.model or ""
    for asked, name in dict.fromkeys((own or usual, name) for (_, own), name in first.items()):
        if ModelName(asked, run.model_aliases).could_be(name):
            continue
        if not run.is_a_deployment:
            fault = ModelName(asked).objection(one_line(name, 100))
            return failed(f"The first reply is no answer: {fault}.")
        verdict.unproven.append(f"That the model is {asked}: its replies name {name}.")
    return verdict


def _source(outcome: Outcome) -> _Source:
    return outcome.replica, outcome.asked_model


def _first_names(stage: StageEvidence) -> dict[_Source, str]:
    """Return the model that each source's first reply of the run named."""
    names: dict[_Source, str] = {}
    for step in stage.ramp_so_far:
        for outcome in step.outcomes:
            if outcome.model:
                names.setdefault(_source(outcome), outcome.model)
    return names


def _judge(stage: StageEvidence, step: Step, first: dict[_Source, str]) -> Iterator[Verdict]:
    yield _not_replayed(stage, step)
    if strays := [
        o for o in step.outcomes if o.model and o.model != first.get(_source(o), o.model)
    ]:
        names = abbreviate(sorted({one_line(str(each.model), 100) for each in strays}))
        yield failed(
            f"The model changed during the run: {len(strays):,} of {len(step.outcomes):,} replies"
            f" name {names}, and the first named {first[_source(strays[0])]}"
            f" (id {abbreviate([each.id for each in strays], 3)})."
            " Turn off the gateway's fallbacks, or pin the model's version."
        )


def _not_replayed(stage: StageEvidence, step: Step) -> Verdict:
    pairs = [
        pair
        for pair in map(pairing(stage, step), step.answered)
        if pair and pair.before.error is None and pair.batch_size <= step.batch_size
    ]
    if not pairs:
        return decide(True, "No record has run before, and no reply names another model.")
    # Against the median too, so that a hiccup among the controls is not taken for a cache. Paced
    # requests may meet no queue at all, as only the fastest control did.
    waits = [pair.before.wait_s for pair in pairs]
    usual = statistics.median(waits)
    if step.arrival_rate:
        usual = min([usual, *(wait for wait in waits if wait > _TOO_QUICK_TO_TELL_S)])
    replayed = [
        after
        for before, after, _ in pairs
        if after.text_hash == before.text_hash
        and max(_FAR_FASTER * after.wait_s, _TOO_QUICK_TO_TELL_S) < min(before.wait_s, usual)
    ]
    share = len(replayed) / len(pairs)
    ok = share <= _MAX_REPLAYED or len(replayed) < _LEAST_REPLAYED
    message = "The answers took too long to be from a cache, and no reply names another model."
    if usual <= _TOO_QUICK_TO_TELL_S:
        message = "The answers are too quick to tell from a cache's. No reply names another model."
    if not ok:
        took = units.duration(statistics.median(each.wait_s for each in replayed))
        message = (
            f"No evidence: {len(replayed):,} of {len(pairs):,} answers came back unchanged in about"
            f" {took}, and took {units.duration(usual)} the first time. A cache is answering in the"
            " engine's place. Turn it off for this run, or give url the engine's own address."
        )
    return decide(ok, message, observed=share, limit=_MAX_REPLAYED, samples=len(pairs))
