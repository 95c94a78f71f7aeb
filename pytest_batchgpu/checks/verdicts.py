"""Helpers that make verdicts, and combine them."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN

Show = Callable[[float | None], str]
_WORST_FIRST = ("fail", "inconclusive", "pass", "skip")


def decide(
    ok: bool,
    message: str,
    *,
    observed: float | None = None,
    limit: float | None = None,
    samples: int = 0,
    unproven: Sequence[str] = (),
) -> Verdict:
    return Verdict(
        verdict="pass" if ok else "fail",
        message=message,
        observed=observed,
        limit=limit,
        samples=samples,
        unproven=list(unproven),
    )


def failed(message: str) -> Verdict:
    return decide(False, message)


def needs_gold(setting: str) -> Verdict:
    return failed(
        f"gates.{setting} is set, but the dataset has no gold answers."
        " Name their field in data.answer_field, or remove the limit."
    )


def caveat(*unproven: str) -> Verdict:
    """Add only to the list of what is not proven."""
    return decide(True, "", unproven=unproven)


def skipped(reason: str, *unproven: str) -> Verdict:
    """Say that there is nothing to judge. The report lists ``unproven`` under "Not proven"."""
    return Verdict(verdict="skip", message=reason, unproven=list(unproven))


def at_most(
    what: str, observed: float | None, limit: float, *, show: Show = units.number, samples: int = 0
) -> Verdict:
    """Pass if ``observed`` is at most ``limit``. A figure that is None or NaN fails."""
    return _compare(what, observed, "the limit", limit, show, samples, is_floor=False)


def at_least(
    what: str, observed: float | None, limit: float, *, show: Show = units.number, samples: int = 0
) -> Verdict:
    """Pass if ``observed`` is at least ``limit``. A figure that is None or NaN fails."""
    return _compare(what, observed, "the limit", limit, show, samples, is_floor=True)


def within(
    what: str,
    observed: float | None,
    setting: str,
    limit: float,
    show: Show,
    samples: int,
    *,
    unavailable: str = "",
) -> Verdict:
    """Judge a figure against the gates.min_ or gates.max_ ``setting``. No figure is a failure."""
    is_floor = setting.startswith("min_")
    verdict = _compare(what, observed, f"gates.{setting}", limit, show, samples, is_floor=is_floor)
    if observed is None:
        verdict.message = f"{verdict.message} {unavailable}".strip()
    return verdict


def _compare(
    what: str,
    observed: float | None,
    name: str,
    limit: float,
    show: Show,
    samples: int,
    *,
    is_floor: bool,
) -> Verdict:
    if observed is None or math.isnan(observed):
        return decide(False, f"{what} is unavailable, so {name} cannot be checked.", limit=limit)
    ok = observed >= limit if is_floor else observed <= limit
    kept, broken = ("which reaches", "below") if is_floor else ("within", "above")
    side = kept if ok else broken
    message = f"{what} is {show(observed)}, {side} {name} = {show(limit)}."
    return decide(ok, message, observed=float(observed), limit=float(limit), samples=int(samples))


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    """Combine verdicts into the worst of them: a failure, then an inconclusive one, then a pass.

    Its message joins the failures, or else all the messages. Its figures are the first worst one's.
    """
    parts = list(verdicts) or [failed("No evidence: there was nothing to judge.")]
    worst_first = sorted(parts, key=lambda part: _WORST_FIRST.index(part.verdict))
    shown = [part for part in worst_first if part.failed] or parts
    bounds = sorted((bound for part in parts for bound in part.bounds.items()), key=itemgetter(1))
    return structs.replace(
        worst_first[0],
        message="\n".join(part.message for part in shown if part.message),
        unproven=list(dict.fromkeys(claim for part in parts for claim in part.unproven)),
        bounds=dict(bounds),
        changes=[change for part in parts for change in part.changes],
        wants=list(dict.fromkeys(want for part in parts for want in part.wants)),
    )


def prefixed(where: str, verdict: Verdict) -> Verdict:
    return structs.replace(verdict, message=f"{where}: {verdict.message}")


def each_step(stage: StageEvidence, check: Callable[[Step], Verdict]) -> Verdict:
    """Apply ``check`` to every step that the gate judges, and combine the verdicts.

    A gate's ``stage.steps`` lacks the steps that opt out of it.
    The main step's verdict leads. Another step's is added if it fails, or if it passes where the
    main step had nothing to judge.
    """
    return across_steps(stage.steps, list(map(check, stage.steps)))


def across_steps(steps: Sequence[Step], verdicts: Sequence[Verdict]) -> Verdict:
    judged = list(zip(steps, verdicts, strict=True))
    [main] = [verdict for step, verdict in judged if step.kind is MAIN]
    others = [
        prefixed(f"In the {step.label}", verdict)
        for step, verdict in judged
        if step.kind is not MAIN
        and (verdict.failed or (verdict.verdict == "pass" and main.verdict == "skip"))
    ]
    claims = (claim for verdict in verdicts for claim in verdict.unproven)
    return structs.replace(all_of([main, *others]), unproven=list(dict.fromkeys(claims)))
