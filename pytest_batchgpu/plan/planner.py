"""Works out which records run at which batch size, in which order."""

from collections.abc import Iterator

from msgspec import structs

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.plan.stages import Plan, PlannedStage, PlannedStep
from pytest_batchgpu.plan.steps import BRIDGE, STEPS
from pytest_batchgpu.settings.schema import DEFAULT_STAGES, Settings, StageSettings, Window


def check_stage_exists(settings: Settings, number: int) -> None:
    if not 1 <= number <= len(settings.stage):
        raise InputError(
            f"There is no stage {number}. Pass --gpu-stage from 1 to {len(settings.stage)},"
            " or add a [[stage]] table to the settings."
        )


def make_plan(
    settings: Settings, available: int, through: int, *, paced: bool = False, bridges: bool = True
) -> Plan:
    """Plan every stage on ``available`` records. Those up to ``through`` must fit.

    In a ``paced`` plan that stage has a soak even without a window, to measure its steady pace.
    """
    plan: list[PlannedStage] = []
    for number, asked in enumerate(settings.stage, 1):
        stage = asked
        if asked.records > available:
            if number <= through and not _has_default_records(number, asked):
                raise InputError(
                    f"Stage {number} asks for {asked.records:,} records, but the dataset has"
                    f" {available:,}. Lower the stage's records, or use a larger dataset."
                )
            size = min(asked.batch_size, available)
            stage = structs.replace(asked, records=available, batch_size=size)
        steps = tuple(step for step in _ramp(stage, plan) if bridges or step.name != BRIDGE.name)
        plan.append(
            PlannedStage(
                number, steps, stage.rehearse, stage.soak, stage.arrival_rate, stage != asked
            )
        )
    rehearsals = [stage for stage in plan[:through] if stage.rehearse]
    if settings.window and settings.window.soak_budget and rehearsals:
        _give_a_soak(plan, rehearsals[-1].number, settings.window.soak_budget)
    if paced:
        own_budget_s = settings.window.soak_budget if settings.window else 0
        _give_a_soak(plan, through, own_budget_s or Window().soak_budget)
    return tuple(plan)


def with_batch_size(settings: Settings, size: int) -> Settings:
    """Return settings whose largest stages have this batch size, and no stage a larger one."""
    largest = max(stage.batch_size for stage in settings.stage)
    stages = []
    for stage in settings.stage:
        own = size if stage.batch_size == largest else min(size, stage.batch_size)
        smaller = stage.reference_batch_size if (stage.reference_batch_size or 0) < own else None
        stages.append(
            structs.replace(
                stage, records=max(stage.records, own), batch_size=own, reference_batch_size=smaller
            )
        )
    limits = settings.limits
    if (limits.throughput_batch_size or 0) > size:
        limits = structs.replace(limits, throughput_batch_size=size)
    return structs.replace(settings, stage=tuple(stages), limits=limits)


def _give_a_soak(plan: list[PlannedStage], number: int, budget_s: float) -> None:
    if (stage := plan[number - 1]).soak_s is None:
        plan[number - 1] = structs.replace(stage, soak_s=budget_s, soak_ends_early=True)


def _has_default_records(number: int, stage: StageSettings) -> bool:
    if number > len(DEFAULT_STAGES):
        return False
    default = DEFAULT_STAGES[number - 1]
    return (stage.records, stage.batch_size) == (default.records, default.batch_size)


def _ramp(stage: StageSettings, earlier: list[PlannedStage]) -> Iterator[PlannedStep]:
    for kind in STEPS.values():
        if kind.span and (span := kind.span(stage, earlier)):
            yield PlannedStep(kind.name, *span)
