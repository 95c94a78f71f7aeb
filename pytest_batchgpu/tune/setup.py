"""The reference's and the candidates' settings, all checked before any engine starts."""

import re
from typing import NamedTuple

from msgspec import structs

from pytest_batchgpu.checks.gates.baseline import ALLOWANCES
from pytest_batchgpu.checks.table import installed_gates
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.plan.planner import make_plan, with_batch_size
from pytest_batchgpu.rig.defaults import resolve
from pytest_batchgpu.settings.schema import Candidate, Settings, Tune
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.sources import settings_of
from pytest_batchgpu.stages.extensions import check_extensions
from pytest_batchgpu.stages.prepare import prepare
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.workload import digest, load_workload

REFERENCE = "reference"
_OF_OTHER_RUNS = (*ALLOWANCES, "max_divergence", "max_spoiled", "min_reuse_speedup")
"""Limits that need a baseline or the study, which a search leaves out."""
_OF_THE_WHOLE_PLAN = ("max_long_p99", "max_drain", "max_drift", "max_memory_growth")
"""Limits that need steps which a screening leaves out."""


class Entrant(NamedTuple):
    name: str
    settings: Settings
    sweeps: bool
    """Whether other batch sizes than its own are tried."""
    why: str = ""
    """For a proposed candidate."""

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w-]+", "-", self.name)


class Setup:
    def __init__(self, settings: Settings, machine: GpuInfo) -> None:
        self._machine = machine
        self.given = settings
        own = structs.replace(resolve(settings, machine), candidate=(), out=None)
        plan = make_plan(own, len(load_workload(own)), through=0)
        largest = max(plan, key=lambda stage: (stage.batch_size, stage.rehearse, stage.number))
        self.through = largest.number
        stages = [  # A default stage shrinks to a small dataset only while it has its default size.
            structs.replace(asked, records=fitted.records, batch_size=fitted.batch_size)
            for asked, fitted in zip(own.stage, plan, strict=True)
        ]
        run, _ = prepare(for_a_search(own), self.through, machine, demo=False)
        if any(stage.capped for stage in plan):
            own = with_batch_size(structs.replace(own, stage=tuple(stages)), largest.batch_size)
        if (most := settings.tune.max_batch_size) and most < largest.batch_size:
            raise InputError(
                f"tune.max_batch_size is {most}, and stage {largest.number} runs at batch"
                f" {largest.batch_size}. Raise the one, or lower the other."
            )
        mark = run.fingerprint
        self.conditions = digest(
            [mark.dataset_hash, mark.prompt_hash, run.real_input, mark.hardware, mark.driver]
        )
        """A hash of what all runs must share to be compared: the data and the machine."""
        self.reference = Entrant(REFERENCE, own, sweeps=True)
        self.candidates = [self.entrant(each) for each in settings.candidate]
        folders = [each.folder.casefold() for each in (self.reference, *self.candidates)]
        for place, each in enumerate(self.candidates, 1):
            if each.folder.casefold() in folders[:place]:
                raise InputError(
                    f"The candidate {one_line(each.name)} would share a folder with the reference"
                    " or an earlier candidate. Give it another name."
                )

    def entrant(self, candidate: Candidate, why: str = "") -> Entrant:
        try:
            settings = resolve(settings_of(candidate, self.reference.settings), self._machine)
            if candidate.batch_size:
                settings = with_batch_size(settings, candidate.batch_size)
            check_extensions(settings, settings.extensions)
            quick = structs.replace(for_a_search(settings), window=None)
            prepare(quick, self.through, self._machine, demo=False)
        except InputError as error:
            problem = Redactor(self.given)(str(error))
            raise InputError(f"In the candidate {one_line(candidate.name)}: {problem}") from None
        return Entrant(candidate.name, settings, sweeps=candidate.batch_size is None, why=why)


def for_a_search(settings: Settings) -> Settings:
    """Return what one of a search's runs is given. The search itself keeps the time."""
    return structs.replace(
        settings,
        baseline=None,
        reuse=False,
        time_budget=None,
        tune=Tune(max_batch_size=settings.tune.max_batch_size),
        limits=structs.replace(settings.limits, **dict.fromkeys(_OF_OTHER_RUNS)),
    )


def for_screening(settings: Settings, through: int) -> Settings:
    """Shorten a plan to its first stage, its smallest batch and stage ``through``.

    A forecast needs the rehearsal, so a plan with a window keeps that too. The user's own gates may
    count on the whole plan, and are left out.
    """
    asked = settings.stage[:through]
    smallest = min(range(through), key=lambda place: asked[place].batch_size)
    rehearsals = [n for n, stage in enumerate(asked) if stage.rehearse and settings.window][-1:]
    stages = []
    for place in sorted({0, smallest, *rehearsals, through - 1}):
        stage = structs.replace(asked[place], rehearse=place in rehearsals, soak=None)
        if place > smallest and stage.batch_size > asked[smallest].batch_size:  # It has controls.
            stage = structs.replace(stage, reference_batch_size=None)
        stages.append(stage)
    gates = installed_gates(settings)
    return structs.replace(
        settings,
        stage=tuple(stages),
        limits=structs.replace(settings.limits, **dict.fromkeys(_OF_THE_WHOLE_PLAN)),
        job=structs.replace(settings.job, max_redone=None),
        gate_files=(),
        extensions={
            name: table for name, table in settings.extensions.items() if name not in gates
        },
    )
