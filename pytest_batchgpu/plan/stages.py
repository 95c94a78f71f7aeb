"""The stages of a plan, as they are saved with a run."""

from collections.abc import Sequence

from msgspec import Struct


class PlannedStep(Struct, frozen=True):
    """Records ``first`` up to ``last`` of the run's one shuffle, at one batch size."""

    name: str
    first: int
    last: int
    batch_size: int

    @property
    def records(self) -> int:
        return self.last - self.first

    def __str__(self) -> str:
        return f"{self.name}: {self.records} records at batch {self.batch_size}"


class PlannedStage(Struct, frozen=True):
    number: int
    steps: tuple[PlannedStep, ...]
    """The stage's part of the ramp. The last is its main step."""
    rehearse: bool = False
    soak_s: float | None = None
    arrival_rate: float | None = None
    capped: bool = False
    """The dataset was smaller than this default stage."""
    soak_ends_early: bool = False
    """``soak_s`` is only a budget: the soak ends once the pace is known."""

    @property
    def records(self) -> int:
        return self.steps[-1].records

    @property
    def batch_size(self) -> int:
        return self.steps[-1].batch_size


Plan = tuple[PlannedStage, ...]


def largest_of(stages: Sequence[PlannedStage]) -> PlannedStage:
    """Return the stage that a pass of these would claim: the last with the largest batch."""
    return max(reversed(stages), key=lambda stage: stage.batch_size)
