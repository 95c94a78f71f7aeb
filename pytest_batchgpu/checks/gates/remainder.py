"""The end of a night: a batch that is not full, with the longest answers last."""

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.gates.completeness import all_answered
from pytest_batchgpu.checks.verdicts import all_of, decide, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import REHEARSES
from pytest_batchgpu.plan.steps import REMAINDER


@gate(requires=REHEARSES, steps=[REMAINDER], limits=["max_drain"], rank=90)
def remainder(stage: StageEvidence) -> Verdict:
    """A last, part-filled batch of the longest answers finishes, within ``max_drain``."""
    step = stage.step(REMAINDER.name)
    limit = stage.limits.max_drain
    complete = all_answered(stage, step)
    if complete.failed:
        return complete
    drain = timeline.drain_s(step)
    total = len(step.outcomes)
    measured = decide(
        True,
        f"With the longest of {total} records last, the last 5% took"
        f" {units.duration(timeline.last_share_s(step, 0.05))}, the last 1%"
        f" {units.duration(timeline.last_share_s(step, 0.01))},"
        f" and draining {units.duration(drain)}.",
        observed=drain,
        samples=total,
    )
    if limit is None:
        return measured
    return all_of([within("Draining", drain, "max_drain", limit, units.duration, total), measured])
