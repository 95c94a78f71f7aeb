"""Keeps the engine full for a time: on the real input if there is one, or else the dataset."""

import itertools
import time
from collections.abc import Iterator

from pytest_batchgpu.analysis.settling import Goal, Settling
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

_BATCHES = 5
_FOR_THE_TUNER = Goal(_BATCHES, least_records=120, least_s=2.0)
_LETTERS = str.maketrans("0123456789", "kmpqrstvwz")
"""A lap's tag must not look like an answer, so it has no digit and no option of multiple choice."""
_UNTAGGED_EVERY = 25
"""A tag moves an embedding or a score, so a few go without, to be compared with their controls."""


def soak(context: StepContext) -> None:
    plan = context.stage.plan
    goal = _goal_of(context.stage.run) if plan.soak_ends_early else None
    keep_full(context, plan.batch_size, goal, most_s=plan.soak_s or 0)


def keep_full(
    context: StepContext,
    batch_size: int,
    goal: Goal | None,
    *,
    most_s: float,
    first_lap: int = 0,
) -> Step:
    """Send records until the pace meets ``goal``, or for ``most_s``, but one batch at least."""
    with context.open([], batch_size, cache_reset=context.engine.reset_cache()) as step:
        deadline = time.monotonic() + most_s
        settling = goal and Settling(step, goal, waves=context.settings.feed == "waves")

        def is_over() -> bool:
            return time.monotonic() > deadline or bool(settling and settling.is_over())

        def tasks() -> Iterator[Task]:
            for task in _laps(context.workload, first_lap):
                if len(step.ids) >= batch_size and is_over():
                    return
                step.ids.append(task.id)
                yield task

        context.send(step, tasks())
    return step


def _goal_of(run: Run) -> Goal:
    """A soak serves a window's forecast, or else only the tuner's comparison of paces."""
    if (window := run.settings.window) is None:
        return _FOR_THE_TUNER
    night = window.records or (run.real_input.records if run.real_input else 1)
    if run.tuning is None:
        return Goal(_BATCHES, night=night)
    size = run.plan[run.through - 1].batch_size  # However short the night, the tuner needs a pace.
    return _FOR_THE_TUNER._replace(
        night=max(night, 2 * _BATCHES * size, 2 * _FOR_THE_TUNER.least_records)
    )


def _laps(workload: Workload, first: int) -> Iterator[Task]:
    """Yield the real input's sample, or else the dataset, without end.

    After lap 0 each record gets a new first line, so that no cache has seen it.
    """
    records = workload.real_input.sample if workload.real_input else workload.records
    for lap in itertools.count(first):
        tag = f"[ref {str(lap).translate(_LETTERS)}]" if lap else ""
        for place, record in enumerate(records, lap):
            is_a_sentinel = place % _UNTAGGED_EVERY == 0 and _gets_numbers(workload, record)
            yield Task(record, "" if is_a_sentinel else tag, lap)


def _gets_numbers(workload: Workload, record: Record) -> bool:
    return route_of(workload.request(record)).limit_field is None
