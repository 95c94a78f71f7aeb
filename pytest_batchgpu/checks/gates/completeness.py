"""Every record gets an answer, once."""

from collections import Counter

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.shares import ShareLimit, share_in_stretches, share_within
from pytest_batchgpu.checks.stretches import stretch_tests
from pytest_batchgpu.checks.table import alpha_of
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, failed
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.text import abbreviate, one_line


def _error_tests(stage: StageEvidence) -> int:
    """Count the gate's statistical tests. A limit of zero needs none."""
    return stretch_tests(stage) if stage.limits.max_error_rate else 0


@gate(tests=_error_tests, limits=["max_error_rate"], rank=10)
def errors(stage: StageEvidence) -> Verdict:
    """The engine lived through the stage, and at most ``max_error_rate`` of requests failed."""
    if stage.saved.failure:
        return failed(stage.saved.failure)
    rule = _limit_on_errors(stage)
    alpha = alpha_of(stage.run)

    def judge(step: Step) -> Verdict:
        whole = _error_rate(stage, step)
        return whole if whole.failed else all_of([whole, *share_in_stretches(step, rule, alpha)])

    return each_step(stage, judge)


@gate(rank=20)
def records(stage: StageEvidence) -> Verdict:
    """Every record has exactly one result, and there is no other result."""
    return each_step(stage, _exactly_once)


def all_answered(stage: StageEvidence, step: Step) -> Verdict:
    """Apply the rules of ``errors`` and ``records``, for a step that has a gate of its own."""
    return all_of([_error_rate(stage, step), _exactly_once(step)])


def _limit_on_errors(stage: StageEvidence) -> ShareLimit:
    limit = stage.limits.max_error_rate
    what = "The share of failed requests"
    name = f"gates.max_error_rate = {limit:g}"
    return ShareLimit(what, lambda o: o.error is not None, limit, name, in_bursts=True)


def _error_rate(stage: StageEvidence, step: Step) -> Verdict:
    failures = step.failed
    total = len(step.outcomes)
    if not total:
        return failed("No request has a result.")
    rate = len(failures) / total
    limit = stage.limits.max_error_rate
    judged = share_within(stage, step, _limit_on_errors(stage), len(failures), total)
    ok = rate < 1 and not judged.failed and (limit > 0 or not failures)
    summary = f"{len(failures):,} of {units.count(total, 'request')} failed"
    if 0 < rate < 1:
        summary += f", {'within' if rate <= limit else 'above'} gates.max_error_rate = {limit:g}"
    lines = [f"{summary}.", *(["This is not yet proof either way."] if rate > limit and ok else [])]
    for cause, count in Counter(outcome.error for outcome in failures).most_common(3):
        ids = [outcome.id for outcome in failures if outcome.error == cause]
        lines.append(f"  {count} x {one_line(str(cause), 400)} (id {abbreviate(ids, 3)})")
    if any("max_completion_tokens" in str(outcome.error) for outcome in failures):
        lines.append("To send it in place of max_tokens, set sampling.max_completion_tokens.")
    message = "\n".join(lines) + ("" if ok else step.log_tail)
    unproven = judged.unproven if ok else []
    return decide(ok, message, observed=rate, limit=limit, samples=total, unproven=unproven)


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
