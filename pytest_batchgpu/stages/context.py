"""What the function of a step is handed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pytest_batchgpu.analysis.capacity import needs_a_probe
from pytest_batchgpu.evidence.load import EngineLoad
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.plan.steps import StepKind
from pytest_batchgpu.rig.feeder import LoadPattern
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.rig.rig import Rig
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stages.cap_probe import USUAL_TOKENS, probe_for_a_cap
from pytest_batchgpu.stages.recorder import Recorder, Task
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload


@dataclass(frozen=True)
class StepContext:
    kind: StepKind
    stage: StageEvidence
    """The stage's plan, and what its earlier steps found."""
    settings: Settings
    """With their secrets, which the run's saved settings lack."""
    workload: Workload
    engine: EngineHandle
    """The warm engine."""
    rig: Rig
    """For a step that starts fresh engines."""
    sampler: Sampler
    recorder: Recorder

    @property
    def main_records(self) -> Sequence[Record]:
        return self.workload.records[: self.stage.plan.records]

    def record(self, tasks: Sequence[Task], batch_size: int, rate: float | None = None) -> None:
        """Run the whole step on the warm engine. With a ``rate``, records arrive at random."""
        size = batch_size if self.kind.is_gathered else min(batch_size, len(tasks))
        ids = [task.id for task in tasks]
        with self.open(ids, size, cache_reset=self.engine.reset_cache()) as step:
            step.arrival_rate = rate
            self.send(step, tasks)

    @contextmanager
    def open(self, ids: list[str], batch_size: int, *, cache_reset: bool) -> Iterator[Step]:
        """Measure and save a step that sends its records by itself, inside the block."""
        step = Step(name=self.kind.name, batch_size=batch_size, ids=ids, cache_reset=cache_reset)
        for earlier in self.stage.saved.steps:
            if earlier.kind is self.kind and self.kind.is_gathered:
                earlier.ids += ids
                step = earlier
        with self.recorder.measuring(self.stage.saved, step):
            yield step
        if needs_a_probe(step):
            step.probe_load = self.probe(batch_size)

    def probe(self, batch_size: int, tokens: int = USUAL_TOKENS) -> EngineLoad | None:
        """Return the warm engine's load under one batch of tiny prompts, with answers so long."""
        first = self.workload.request(self.workload.records[0])
        with self.sampler.phase("warming"):
            return probe_for_a_cap(self.engine, batch_size, tokens, like=first)

    def send(self, step: Step, tasks: Iterable[Task]) -> None:
        """Send tasks of an open step to the warm engine."""
        settings = self.settings
        pattern = LoadPattern(step.batch_size, settings.feed, step.arrival_rate, settings.seed)
        self.recorder.send(self.stage.saved, step, tasks, pattern, self.engine)
