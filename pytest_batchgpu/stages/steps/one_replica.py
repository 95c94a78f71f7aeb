"""One replica's share of the main step, on that replica alone: the control for scaling."""

from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task


def run(context: StepContext) -> None:
    pool = context.engine.engine
    replicas = context.settings.replica_count
    assert isinstance(pool, Pool), "the step is planned only for several replicas"
    share = context.main_records[: len(context.main_records) // replicas]
    with pool.only_the_first():
        context.record(list(map(Task, share)), context.stage.plan.batch_size // replicas)
