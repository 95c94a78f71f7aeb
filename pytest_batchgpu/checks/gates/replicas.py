"""No replica is wrong or slow. In the totals, the healthy ones would cover for it."""

import statistics
from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.verdicts import decide, failed, within
from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import HAS_REPLICAS
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stats import percentile_floor

NOTICEABLY_SLOWER = 1.5


@gate(requires=HAS_REPLICAS, tests=1, limits=["max_replica_slowdown"], rank=120)
def replicas(stage: StageEvidence) -> Verdict:
    """No replica answers worse than the rest, or is slower than ``max_replica_slowdown``."""
    main = stage.main
    members = stage.run.replicas
    efficiency = timeline.scaling_efficiency(stage.saved.steps)
    message = (
        f"{len(members)} replicas shared the records, and none answered worse than the others."
    )
    if efficiency is not None:
        message += f" Their scaling efficiency is {units.share(efficiency)}."
    summary = decide(True, message, observed=efficiency, samples=len(main.outcomes))

    def rules(step: Step) -> Iterator[Part]:
        yield summary
        for replica in members:
            yield from _rules(stage, step, replica)

    return judge_steps(stage, rules, pools=False)


def _rules(stage: StageEvidence, step: Step, replica: Replica) -> Iterator[Part]:
    own = [outcome for outcome in step.latest if outcome.replica == replica.number]
    rest = [outcome for outcome in step.latest if outcome.replica != replica.number]
    if own and rest:
        yield _worse_than(rest, own, replica, has_gold=stage.run.has_gold)
        yield from _slower_than(rest, own, replica, stage.limits.max_replica_slowdown, step)
    elif step.batch_size >= len(stage.run.replicas) and not any(
        outcome.replica == replica.number for outcome in step.outcomes
    ):
        yield failed(f"Replica {replica} answered no record.")


def _worse_than(
    rest: list[Outcome], own: list[Outcome], replica: Replica, *, has_gold: bool
) -> Finding:
    harm, control = (Harm.among(sum(not o.good for o in each), len(each)) for each in (own, rest))
    summary = (
        f"Replica {replica} is {'wrong' if has_gold else 'unreadable'} in"
        f" {units.share(harm.mean)} of its {len(own):,} answers, and the others in"
        f" {units.share(control.mean)} of theirs."
    )
    if errors := sum(outcome.error is not None for outcome in own):
        summary += f" {errors:,} of its requests failed."
    return Finding(harm=harm, control=control, summary=summary, is_quiet=True)


def _slower_than(
    rest: list[Outcome], own: list[Outcome], replica: Replica, limit: float | None, step: Step
) -> Iterator[Verdict]:
    ours = _seconds_per_token(own)
    theirs = _seconds_per_token(rest)
    if not (ours and theirs):
        return
    usual = statistics.median(theirs)
    slowdown = statistics.median(ours) / usual
    if limit is not None:
        yield within(
            f"The slowdown of replica {replica}",
            slowdown,
            "max_replica_slowdown",
            limit,
            units.number,
            len(ours),
        )
    elif step.kind is MAIN and percentile_floor(ours, 50, risk=0.05) > NOTICEABLY_SLOWER * usual:
        claim = (
            f"Replica {replica} is slow:"
            f" a token takes it {slowdown:.1f} times as long as the others."
        )
        yield decide(True, claim, unproven=[f"That the replicas are alike. {claim}"])


def _seconds_per_token(outcomes: list[Outcome]) -> list[float]:
    return [o.wait_s / o.output_length for o in outcomes if o.error is None]
