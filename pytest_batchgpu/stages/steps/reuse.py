"""Half of the reuse-or-reload study: concurrent callers submit chunks to one new engine."""

from pytest_batchgpu.rig.feeder import LoadPattern
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.study import record_on_fresh_engines, study_tasks


def run(context: StepContext) -> None:
    study = context.settings.study
    tasks = study_tasks(context)
    pattern = LoadPattern(min(study.batch_size, len(tasks)), chunk_size=study.chunk_size)
    record_on_fresh_engines(context, [tasks], pattern)
