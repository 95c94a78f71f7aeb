"""No replica is wrong or slow. In the totals, the healthy ones would cover for it."""

import statistics
from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, failed, within
from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import HAS_REPLICAS
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stats import fisher, percentile_floor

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
    alpha = Judge.of(stage).level / (len(members) * len(stage.steps) or 1)

    def judge(step: Step) -> Verdict:
        found = [verdict for each in members for verdict in _judge(stage, step, each, alpha)]
        return all_of([summary, *found])

    return each_step(stage, judge)


def _judge(stage: StageEvidence, step: Step, replica: Replica, alpha: float) -> Iterator[Verdict]:
    own = [outcome for outcome in step.latest if outcome.replica == replica.number]
    rest = [outcome for outcome in step.latest if outcome.replica != replica.number]
    if not (own and rest):
        served = any(outcome.replica == replica.number for outcome in step.outcomes)
        if not served and step.batch_size >= len(stage.run.replicas):
            yield failed(f"Replica {replica} answered no record.")
        return
    good, others_good = (sum(outcome.good for outcome in group) for group in (own, rest))
    if fisher(good, len(own), others_good, len(rest)) <= alpha:
        errors = sum(outcome.error is not None for outcome in own)
        right = "right" if stage.run.has_gold else "in a valid format"
        yield failed(
            f"Replica {replica} is wrong:"
            f" {units.share(good / len(own))} of its {len(own):,} answers"
            f" were {right}, against {units.share(others_good / len(rest))} of the others'."
            + (f" {errors:,} of its requests failed." if errors else "")
        )
    ours = _seconds_per_token(own)
    theirs = _seconds_per_token(rest)
    if not (ours and theirs):
        return
    usual = statistics.median(theirs)
    limit = stage.limits.max_replica_slowdown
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
