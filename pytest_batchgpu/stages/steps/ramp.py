"""The reference, bridge and main steps: the records and the batch size that the plan gives."""

from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task


def run(context: StepContext) -> None:
    plan = context.stage.plan
    [step] = [step for step in plan.steps if step.name == context.kind.name]
    tasks = [Task(record) for record in context.workload.records[step.first : step.last]]
    context.record(tasks, step.batch_size, plan.arrival_rate if context.kind is MAIN else None)
