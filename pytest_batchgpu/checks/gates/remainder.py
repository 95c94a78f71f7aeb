"""The end of a night: a batch that is not full."""

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.gates.completeness import all_answered
from pytest_batchgpu.checks.verdicts import all_of, decide, failed, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import REHEARSES
from pytest_batchgpu.plan.steps import REMAINDER


@gate(requires=REHEARSES, steps=[REMAINDER], limits=["max_drain"], rank=90)
def remainder(stage: StageEvidence) -> Verdict:
    """A last, part-filled batch finishes. The longest answers drain within ``max_drain``.

    The main step's own last batch serves, unless that is full or the limit is set.
    """
    limit = stage.limits.max_drain
    if any(step.kind is REMAINDER for step in stage.saved.steps):
        step = stage.step(REMAINDER.name)
        which = f"With the longest of {len(step.ids)} records last"
    elif not REMAINDER.when.holds(stage.ahead):
        step = stage.main
        which = f"With the main step ending on a batch of {len(step.ids) % step.batch_size}"
    elif limit is not None and not stage.saved.failure:
        return failed("gates.max_drain was not set when this run was made. Run it again with that.")
    else:
        raise stage.lacks("its remainder step")
    complete = all_answered(stage, step)
    if complete.failed:
        return complete
    drain = timeline.drain_s(step)
    total = len(step.outcomes)
    measured = decide(
        True,
        f"{which}, the last 5% took"
        f" {units.duration(timeline.last_share_s(step, 0.05))}, the last 1%"
        f" {units.duration(timeline.last_share_s(step, 0.01))},"
        f" and draining {units.duration(drain)}.",
        observed=drain,
        samples=total,
    )
    if limit is None:
        return measured
    return all_of([within("Draining", drain, "max_drain", limit, units.duration, total), measured])
