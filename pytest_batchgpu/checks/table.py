"""The table of gates, and what is derived from it."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_batchgpu import extensions
from pytest_batchgpu.checks import gates
from pytest_batchgpu.checks.definition import LAST, Gate
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import StageEvidence, asked_stages, planned_stages
from pytest_batchgpu.plan.conditions import Condition
from pytest_batchgpu.settings.schema import Settings


@functools.cache
def built_in_gates() -> dict[str, Gate]:
    """Return the gates that the modules of checks/gates/ define, by name and in order."""
    names = [module.name for module in pkgutil.iter_modules(gates.__path__, f"{gates.__name__}.")]
    found = [
        value
        for module in map(importlib.import_module, names)
        for value in vars(module).values()
        if isinstance(value, Gate)
    ]
    return {each.name: each for each in sorted(found, key=lambda each: each.rank)}


def installed_gates(settings: Settings) -> dict[str, Gate]:
    """Return the gates from other packages that the settings turn on, each by its own table."""
    return {
        name: replace(extensions.load("gates", name, Gate), name=name)
        for name in settings.extensions
        if name in extensions.installed("gates")
    }


def gates_of(run: Run) -> dict[str, Gate]:
    return built_in_gates() | installed_gates(run.settings)


def gates_at(stage: StageEvidence) -> list[Gate]:
    """Return the gates that judge a stage, in order."""
    return [gate for gate in gates_of(stage.run).values() if gate.judges(stage)]


def rank_of(name: str) -> int:
    """Return a gate's place within its stage. Those that are not built in come last."""
    return built_in_gates()[name].rank if name in built_in_gates() else LAST


def tests_in(run: Run) -> int:
    """Count the shares of the false-alarm budget that the run's gates claim."""
    built_in = sum(tests_of(gate, run) for gate in built_in_gates().values())
    return built_in + sum(run.outside_tests.values())


def tests_of(gate: Gate, run: Run) -> int:
    return sum(gate.tests_at(stage) for stage in asked_stages(run) if gate.judges(stage))


def unchecked_limits(run: Run, stages: Sequence[StageEvidence]) -> Iterator[tuple[str, Condition]]:
    """Yield each limit that is set, but that none of ``stages`` would check."""
    for gate in gates_of(run).values():
        for key, condition in gate.limits_set(run.settings):
            if gate.name in run.predates:
                why = f"the run was saved before the {gate.name} gate existed."
                yield key, condition._replace(otherwise=why)
            elif not any(condition.holds(stage.ahead) for stage in stages):
                yield key, condition


def refuse_unchecked_limits(run: Run) -> None:
    """Refuse a limit that no stage of the plan would check. It would look as if it had held."""
    for key, condition in unchecked_limits(run, planned_stages(run)):
        raise InputError(f"{key} is set, but {condition.otherwise}")
