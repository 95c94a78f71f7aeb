"""Runs the rounds of a gathering on the warm engine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.plan.steps import StepKind
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task
from pytest_batchgpu.stages.token_scores import StageScorer, naming_the_scoring


@dataclass(frozen=True)
class Rounds:
    context_for: Callable[[StepKind], StepContext]
    scorer: StageScorer
    deadline: float

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def send(self, kind: StepKind, tasks: Sequence[Task], batch_size: int) -> None:
        """Add the tasks to the stage's one step of that kind."""
        self.context_for(kind).record(tasks, batch_size)

    def score(self, step: Step, seconds: float) -> bool:
        with naming_the_scoring():
            return seconds > 0 and self.scorer.score(step, seconds)
