"""Every record gets an answer, once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.shares import ShareLimit, share_in_stretches, share_within
from pytest_batchgpu.checks.verdicts import decide, each_step, failed
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.text import abbreviate, one_line


@gate(limits=["max_error_rate"], gathers=True, rank=10)
def errors(stage: StageEvidence) -> Verdict:
    """The engine lived through the stage, and at most ``max_error_rate`` of requests failed."""
    if stage.saved.failure:
        return failed(stage.saved.failure)
    return judge_steps(stage, lambda step: _error_rate(stage, step), pools=False)


@gate(rank=20)
def records(stage: StageEvidence) -> Verdict:
    """Every record has exactly one result, and there is no other result."""
    return each_step(stage, _exactly_once)


def all_answered(stage: StageEvidence, step: Step) -> Verdict:
    """Apply the rules of ``errors`` and ``records``, for a step that has a gate of its own."""
    return Judge.of(stage)([*_error_rate(stage, step), _exactly_once(step)])


def _error_rate(stage: StageEvidence, step: Step) -> Iterator[Part]:
    failures = step.failed
    total = len(step.outcomes)
    if not total:
        yield failed("No request has a result.")
        return
    limit = stage.limits.max_error_rate
    what = "The share of failed requests"
    name = f"gates.max_error_rate = {limit:g}"
    rule = ShareLimit(what, lambda o: o.error is not None, limit, name, in_bursts=True)
    rate = len(failures) / total
    side = f", {rule.side_of(rate)}" if 0 < rate < 1 else ""
    summary = f"{len(failures):,} of {units.count(total, 'request')} failed{side}."
    lines = [summary]
    for cause, count in Counter(outcome.error for outcome in failures).most_common(3):
        ids = [outcome.id for outcome in failures if outcome.error == cause]
        lines.append(f"  {count} x {one_line(str(cause), 400)} (id {abbreviate(ids, 3)})")
    if any("max_completion_tokens" in str(outcome.error) for outcome in failures):
        lines.append("To send it in place of max_tokens, set sampling.max_completion_tokens.")
    message = "\n".join(lines)
    if rate == 1:
        yield decide(False, message + step.log_tail, observed=rate, limit=limit, samples=total)
        return
    found = share_within(stage, step, rule, len(failures), total)
    # Requests fail in bursts, so more answers would only dilute one.
    yield replace(found, summary=message, details=step.log_tail.splitlines()[1:], wants=None)
    if limit:
        yield from share_in_stretches(step, rule)


def _exactly_once(step: Step) -> Verdict:
    seen = Counter(outcome.id for outcome in step.outcomes)
    asked = set(step.ids)
    faults = {
        "missing": [id_ for id_ in step.ids if id_ not in seen],
        "duplicated": [id_ for id_, times in seen.items() if times > 1],
        "unexpected": [id_ for id_ in seen if id_ not in asked],
    }
    found = [f"{len(ids):,} {fault}: id {abbreviate(ids)}." for fault, ids in faults.items() if ids]
    return decide(
        not found,
        "\n".join(found) or f"Each of {units.count(len(asked), 'record')} has exactly one result.",
        observed=sum(map(len, faults.values())),
        limit=0,
        samples=len(asked),
    )
