"""Applies a gate's rules to each step of a stage."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from msgspec import structs

from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.judge import SELDOM, Judge
from pytest_batchgpu.checks.verdicts import across_steps, all_of, caveat, prefixed
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN, MORE


def judge_steps(
    stage: StageEvidence, rules: Callable[[Step], Iterable[Part]], *, pools: bool = True
) -> Verdict:
    """Apply a gate's rules to every step that it judges.

    Only the main step's findings give bounds, and only it can be given more. If the gate ``pools``,
    it comes with the answers that were gathered for it.
    """
    judge = Judge.of(stage)
    main = stage.pooled_main if pools else stage.main

    def parts_of(step: Step) -> list[Part]:
        if step.kind is MAIN:
            return list(rules(main))
        return [
            replace(part, is_claimed=False, wants=None)
            if isinstance(part, Finding)
            else structs.replace(part, wants=[])
            for part in rules(step)
        ]

    steps = [step for step in stage.steps if not (pools and step.kind is MORE)]
    verdict = across_steps(steps, judge.each(list(map(parts_of, steps))))
    if main is stage.main or verdict.verdict != "pass":
        return verdict
    return all_of([verdict, undiluted(judge, rules(stage.main))])


def undiluted(judge: Judge, parts: Iterable[Part]) -> Verdict:
    """Judge the main step alone. A fault of sustained load need not recur in a short round."""
    findings = [
        replace(part, is_past_limit=False, is_near_limit=False)
        for part in parts
        if isinstance(part, Finding)
    ]
    alone = replace(judge, decided_later=True)(findings or [caveat()])
    if alone.failed:
        return structs.replace(prefixed("Without the answers that were gathered", alone), wants=[])
    # State its own bound if chance seldom gives its harm, unless that would widen a set margin.
    stated = [f for f in findings if f.margin and f.margin.asked_in(judge.limits) is None]
    suspicious = [f for f in stated if not f.is_limit and f.chance() <= SELDOM]
    suspicious.sort(key=lambda each: each.bound)  # Of one margin's bounds, the widest stays.
    bounds = {each.margin.name: each.bound for each in suspicious if each.margin}
    return Verdict(verdict="pass", message="", bounds=bounds)
