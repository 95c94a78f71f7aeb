"""Helpers that make verdicts, and combine them."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN

Show = Callable[[float | None], str]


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
    """Combine verdicts into one, which fails if any of them does.

    Its message joins the failures, or else all the messages. Its figures are the first one's.
    """
    parts = list(verdicts) or [failed("No evidence: there was nothing to judge.")]
    failures = [part for part in parts if part.failed]
    first = next(iter(failures or [part for part in parts if part.verdict == "pass"] or parts))
    return structs.replace(
        first,
        message="\n".join(part.message for part in failures or parts),
        unproven=list(dict.fromkeys(claim for part in parts for claim in part.unproven)),
    )


def each_step(stage: StageEvidence, check: Callable[[Step], Verdict]) -> Verdict:
    """Apply ``check`` to every step that the gate judges, and combine the verdicts.

    A gate's ``stage.steps`` lacks the steps that opt out of it.
    The main step's verdict leads. Another step's is added if it fails, or if it passes where the
    main step had nothing to judge.
    """
    verdicts = [(step, check(step)) for step in stage.steps]
    [main] = [verdict for step, verdict in verdicts if step.kind is MAIN]
    others = [
        structs.replace(verdict, message=f"In the {step.label}: {verdict.message}")
        for step, verdict in verdicts
        if step.kind is not MAIN
        and (verdict.failed or (verdict.verdict == "pass" and main.verdict == "skip"))
    ]
    claims = (claim for _, verdict in verdicts for claim in verdict.unproven)
    return structs.replace(all_of([main, *others]), unproven=list(dict.fromkeys(claims)))
