"""Conditions on a stage, which decide the steps that it runs and the gates that judge it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pytest_batchgpu.plan.stages import Plan, PlannedStage, largest_of
from pytest_batchgpu.settings.schema import Settings


@dataclass(frozen=True)
class StageAhead:
    """What is known of a stage before it runs."""

    settings: Settings
    stages: Plan
    number: int
    through: int
    """The last stage that was asked for."""

    @property
    def plan(self) -> PlannedStage:
        return self.stages[self.number - 1]

    @property
    def is_last(self) -> bool:
        return self.number == self.through

    @property
    def claimed_number(self) -> int:
        """The stage whose batch size and bounds a pass would state."""
        return largest_of(self.stages[: self.through]).number

    @property
    def has_a_larger_batch(self) -> bool:
        """Whether its ramp has records that run earlier at a smaller batch size."""
        earlier = [step for each in self.stages[: self.number - 1] for step in each.steps]
        return any(
            old.batch_size < new.batch_size and old.first < new.last and new.first < old.last
            for place, new in enumerate(self.plan.steps)
            for old in (*earlier, *self.plan.steps[:place])
        )

    @property
    def forecast_number(self) -> int:
        """The stage that a forecast is made from: the last rehearsal, or else the last stage."""
        rehearsals = [stage.number for stage in self.stages[: self.through] if stage.rehearse]
        return max(rehearsals, default=self.through)


class Condition(NamedTuple):
    holds: Callable[[StageAhead], bool]
    otherwise: str = ""
    """The cause and the fix, for a limit that needs this condition when no stage meets it."""


ALWAYS = Condition(lambda _: True)
NEVER = Condition(lambda _: False)
REHEARSES = Condition(
    lambda stage: stage.plan.rehearse, "no stage is a rehearsal. Set rehearse = true on one."
)
NEEDS_A_REMAINDER_STEP = Condition(
    lambda stage: (
        stage.plan.rehearse
        and (
            stage.settings.limits.max_drain is not None
            or stage.plan.records % stage.plan.batch_size == 0
        )
    )
)
"""Otherwise the main step ends on a part-filled batch, and no limit needs its worst case."""
SOAKS = Condition(
    lambda stage: bool(stage.plan.soak_s), "no stage has a soak. Give one a soak time."
)
STUDIES_REUSE = Condition(
    lambda stage: stage.settings.reuse and stage.is_last, "the study is off. Pass --gpu-reuse."
)
CHECKS_FOR_LEAKS = Condition(
    lambda stage: stage.settings.limits.max_memory_growth is not None and stage.is_last
)
HAS_REPLICAS = Condition(
    lambda stage: stage.settings.replica_count > 1,
    "the run has one replica. Set replicas, or give url a list.",
)
MEASURES_SCALING = Condition(
    lambda stage: (
        1 < stage.settings.replica_count <= stage.plan.batch_size
        and stage.number == stage.forecast_number
    )
)
HAS_A_LARGER_BATCH = Condition(
    lambda stage: stage.has_a_larger_batch, "no stage has a larger batch than an earlier one."
)
HAS_CONTROLS = Condition(
    lambda stage: stage.has_a_larger_batch or stage.settings.baseline is not None,
    "no stage has a larger batch than an earlier one, and there is no baseline.",
)
NAMES_A_BASELINE = Condition(
    lambda stage: stage.settings.baseline is not None,
    "there is no baseline. Pass --gpu-baseline=DIR, or an empty --gpu-baseline= to record the"
    " first one.",
)
