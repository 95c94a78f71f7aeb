"""The two steps of the reuse-or-reload study."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.rig.feeder import LoadPattern
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.rig.rig import Rig
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task

DEFAULT_RECORDS = 500
_COMPILE_CACHES = (
    "VLLM_CACHE_ROOT",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def reuse(context: StepContext) -> None:
    """Half of the reuse-or-reload study: concurrent callers submit chunks to one new engine."""
    study = context.settings.study
    tasks = _tasks(context)
    pattern = LoadPattern(min(study.batch_size, len(tasks)), chunk_size=study.chunk_size)
    _record_on_fresh_engines(context, [tasks], pattern)


def reload(context: StepContext) -> None:
    """Half of the reuse-or-reload study: each chunk in turn, on an engine of its own."""
    study = context.settings.study
    tasks = _tasks(context)
    chunks = [tasks[at : at + study.chunk_size] for at in range(0, len(tasks), study.chunk_size)]
    _record_on_fresh_engines(context, chunks, LoadPattern(min(study.batch_size, len(chunks[0]))))


def _tasks(context: StepContext) -> list[Task]:
    count = context.settings.study.records or min(DEFAULT_RECORDS, context.stage.plan.records)
    return list(map(Task, context.workload.records[:count]))


def _record_on_fresh_engines(
    context: StepContext, shares: Sequence[Sequence[Task]], pattern: LoadPattern
) -> None:
    """Run a step with a new engine for each share of its tasks. Its time includes every load."""
    saved = context.stage.saved
    ids = [task.id for share in shares for task in share]
    context.rig.stop_warm()
    with context.open(ids, pattern.batch_size, cache_reset=True) as step:
        for share in shares:
            with _fresh_engine(context.rig, context.settings) as engine:
                saved.loads_s.setdefault(step.name, []).append(engine.start_s)
                context.recorder.send(saved, step, share, pattern, engine)


@contextmanager
def _fresh_engine(rig: Rig, settings: Settings) -> Iterator[EngineHandle]:
    with tempfile.TemporaryDirectory(prefix="batchgpu-cache-") as cache:
        cold = {name: f"{cache}/{name.lower()}" for name in _COMPILE_CACHES}
        engine = rig.fresh(settings, cold if settings.study.cold_compile_cache else {})
        try:
            yield engine
        finally:
            engine.stop()
    # After a leak the next engine would get a smaller cache, and the study would measure that.
    if leaks := rig.take_leaks():
        raise EngineError(leaks[-1])
