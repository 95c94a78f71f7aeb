"""A warm engine, against a fresh one for each chunk."""

from msgspec import Struct

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.drops import drop_between
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.gates.completeness import all_answered
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.pairs import pair_up
from pytest_batchgpu.checks.verdicts import decide, prefixed, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import STUDIES_REUSE
from pytest_batchgpu.plan.steps import RELOAD, REUSE, StepKind

MODES = {REUSE: "on one warm engine", RELOAD: "on a fresh engine for each chunk"}


class StudyMode(Struct, kw_only=True):
    """One column of the study's table. docs/tune.md defines the figures."""

    wall_clock_s: float
    model_loads: int
    cold_start_per_question_s: float
    effective_batch_size: float | None
    peak_decode_tokens_per_s: float | None
    mean_utilization: float | None
    computing_share: float | None
    idle_share: float | None
    energy_per_correct_j: float | None
    accuracy: float | None
    """None without gold answers. The energy is then for each answer in a valid format."""


def mode_of(stage: StageEvidence, kind: StepKind) -> StudyMode:
    step = stage.step(kind.name)
    loads = stage.saved.loads_s[kind.name]
    usage = step.usage
    good = step.good
    stated = stage.run.settings.study.container_start * len(loads)
    wall = step.elapsed_s + stated

    def of_wall(share: float | None) -> float | None:
        """Convert a share of the step to one of the whole time, with idle container starts."""
        return None if share is None else share * step.elapsed_s / wall

    return StudyMode(
        wall_clock_s=wall,
        model_loads=len(loads),
        cold_start_per_question_s=(sum(loads) + stated) / len(step.ids),
        effective_batch_size=timeline.mean_in_flight(step),
        peak_decode_tokens_per_s=timeline.peak_tokens_per_s(step),
        mean_utilization=of_wall(usage.mean_utilization),
        computing_share=of_wall(usage.computing_share),
        idle_share=of_wall(usage.idle_share),
        energy_per_correct_j=usage.energy_j / good if usage.energy_j and good else None,
        accuracy=good / len(step.ids) if stage.run.has_gold else None,
    )


@gate(
    requires=STUDIES_REUSE,
    steps=list(MODES),
    tests=1,
    limits=["min_reuse_speedup"],
    rank=130,
)
def reuse(stage: StageEvidence) -> Verdict:
    """Both modes answer every record as well as the ramp did, and reuse is fast enough."""
    warm, fresh = (mode_of(stage, kind).wall_clock_s for kind in MODES)
    speedup = fresh / warm
    total = len(stage.step(REUSE.name).ids)
    least = stage.limits.min_reuse_speedup
    message = (
        f"Reuse took {units.duration(warm)} and reload {units.duration(fresh)}:"
        f" a speed-up of {speedup:.2f}."
    )
    verdicts: list[Part] = [decide(True, message, observed=speedup, limit=least, samples=total)]
    if least is not None:
        verdicts.append(
            within("The speed-up", speedup, "min_reuse_speedup", least, units.number, total)
        )
    for kind, when in MODES.items():
        step = stage.step(kind.name)
        complete = all_answered(stage, step)
        if complete.failed:
            verdicts.append(prefixed(f"In {kind.name} mode", complete))
        if pairs := pair_up(stage, step):
            verdicts.append(drop_between(pairs, when))
    return Judge.of(stage)(verdicts)
