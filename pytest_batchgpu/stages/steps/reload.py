"""Half of the reuse-or-reload study: each chunk in turn, on an engine of its own."""

from pytest_batchgpu.rig.feeder import LoadPattern
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.study import record_on_fresh_engines, study_tasks


def run(context: StepContext) -> None:
    study = context.settings.study
    tasks = study_tasks(context)
    chunks = [tasks[at : at + study.chunk_size] for at in range(0, len(tasks), study.chunk_size)]
    record_on_fresh_engines(context, chunks, LoadPattern(min(study.batch_size, len(chunks[0]))))
