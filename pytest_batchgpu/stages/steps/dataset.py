"""The steps that send a part of the dataset, as it is, to the warm engine."""

import math
import random

from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task


def ramp(context: StepContext) -> None:
    """The reference, bridge and main steps: the records and the batch size that the plan gives."""
    plan = context.stage.plan
    [step] = [step for step in plan.steps if step.name == context.kind.name]
    tasks = [Task(record) for record in context.workload.records[step.first : step.last]]
    context.record(tasks, step.batch_size, plan.arrival_rate if context.kind is MAIN else None)


def repeat(context: StepContext) -> None:
    """The main step again, to see whether the engine's memory grows."""
    plan = context.stage.plan
    context.record(list(map(Task, context.main_records)), plan.batch_size, plan.arrival_rate)


def one_replica(context: StepContext) -> None:
    """One replica's share of the main step, on that replica alone: the control for scaling."""
    pool = context.engine.engine
    replicas = context.settings.replica_count
    assert isinstance(pool, Pool), "the step is planned only for several replicas"
    share = context.main_records[: len(context.main_records) // replicas]
    with pool.only_the_first():
        context.record(list(map(Task, share)), context.stage.plan.batch_size // replicas)


def remainder(context: StepContext) -> None:
    """A full batch and a part-filled one, ending with the records whose answers were longest."""
    main = context.stage.main
    length = {o.id: (o.output_length, o.prompt_chars) for o in main.outcomes}
    records = sorted(context.main_records, key=lambda record: length[record.id])
    extra = math.ceil(main.batch_size / 3)
    longest = records[-extra:]
    others = records[:-extra]
    typical = random.Random(0).sample(others, min(main.batch_size, len(others)))
    context.record(list(map(Task, typical + longest)), main.batch_size)
