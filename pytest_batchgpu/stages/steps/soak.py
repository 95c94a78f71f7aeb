"""Keeps the engine full for a time: on the real input if there is one, or else the dataset."""

import time
from collections.abc import Callable, Iterator

from pytest_batchgpu.analysis.steady import records_for_a_pace
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.forecast.settling import Settling
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.laps import laps
from pytest_batchgpu.stages.recorder import Task

_LEAST_FOR_A_PACE_S = 2.0


def run(context: StepContext) -> None:
    size = context.stage.plan.batch_size
    with context.open([], size, cache_reset=context.engine.reset_cache()) as step:
        is_over = _ending(context.stage, step)

        def tasks() -> Iterator[Task]:
            for task in laps(context.workload):
                if len(step.ids) >= size and is_over():
                    return
                step.ids.append(task.id)
                yield task

        context.send(step, tasks())


def _ending(stage: StageEvidence, soak: Step) -> Callable[[], bool]:
    """A soak ends at its time, or if that is only a budget, once it has served its purposes."""
    began = time.monotonic()
    run = stage.run
    settling = Settling(run, soak) if run.settings.window else None
    records, least_s = (
        (records_for_a_pace(stage.main), _LEAST_FOR_A_PACE_S) if run.tuning else (0, 0)
    )

    def is_over() -> bool:
        elapsed_s = time.monotonic() - began
        may_end = stage.plan.soak_ends_early and len(soak.ids) >= records and elapsed_s >= least_s
        is_settled = may_end and (settling is None or settling.is_over())
        return is_settled or elapsed_s > (stage.plan.soak_s or 0)

    return is_over
