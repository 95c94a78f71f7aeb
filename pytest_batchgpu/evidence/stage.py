"""One stage of a run, as a gate sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.records import read_transcripts
from pytest_batchgpu.evidence.run import Run, Stage
from pytest_batchgpu.evidence.steps import Outcome, Step, Transcript
from pytest_batchgpu.plan.conditions import StageAhead
from pytest_batchgpu.plan.stages import PlannedStage
from pytest_batchgpu.plan.steps import MAIN, MORE, SOAK, STEPS, StepKind
from pytest_batchgpu.settings.schema import Limits


@dataclass(frozen=True)
class StageEvidence:
    """One stage of a run: what every gate is handed."""

    run: Run
    number: int
    folder: Path | None = None
    """The run's folder, where the texts are."""
    gate: str | None = None
    """The gate that is judging it. ``steps`` leaves out those that opt out of this gate."""

    @property
    def ahead(self) -> StageAhead:
        return StageAhead(self.run.settings, self.run.plan, self.number, self.run.through)

    @property
    def plan(self) -> PlannedStage:
        return self.run.plan[self.number - 1]

    @property
    def limits(self) -> Limits:
        """The settings of the ``[gates]`` table."""
        return self.run.settings.limits

    @property
    def is_last(self) -> bool:
        """Whether it is the last stage that was asked for. The plan may have later ones."""
        return self.number == self.run.through

    @property
    def sets_the_forecast(self) -> bool:
        return self.number == self.ahead.forecast_number

    @property
    def planned_kinds(self) -> list[StepKind]:
        """The kinds of step that it is to run, in order, without those that opt out."""
        ramp = {step.name for step in self.plan.steps}
        return [
            kind
            for kind in STEPS.values()
            if (kind.name in ramp if kind.in_ramp else kind.when.holds(self.ahead))
            and self.gate not in kind.opts_out
        ]

    @property
    def saved(self) -> Stage:
        never_ran = Stage(number=self.number, failure=f"Stage {self.number} never ran.")
        return next((each for each in self.run.stages if each.number == self.number), never_ran)

    @property
    def main(self) -> Step:
        """The stage's own step."""
        return self.step(MAIN.name)

    @property
    def pooled_main(self) -> Step:
        """The main step, and any more answers that were gathered at its batch size."""
        main = self.main
        more = next((s for s in self.saved.steps if s.kind is MORE and s.finished), None)
        if more is None:
            return main
        return structs.replace(
            main,
            ids=main.ids + more.ids,
            outcomes=main.outcomes + more.outcomes,
            log_tail=main.log_tail or more.log_tail,
        )

    @property
    def pace_step(self) -> Step:
        """The step that is most like the night: the soak, or else the main one."""
        return self.step(SOAK.name) if SOAK.when.holds(self.ahead) else self.main

    @property
    def ramp(self) -> list[Step]:
        """The main step, after any reference and bridge steps."""
        return [self.step(planned.name) for planned in self.plan.steps]

    @property
    def steps(self) -> list[Step]:
        """The steps to judge: the ramp, which has to be whole, and the others that finished."""
        others = [step for step in self.saved.steps if step.finished and not step.kind.in_ramp]
        return [step for step in self.ramp + others if self.gate not in step.kind.opts_out]

    @property
    def ramp_so_far(self) -> list[Step]:
        """The finished ramp steps of this stage and the earlier ones."""
        stages = [stage for stage in self.run.stages if stage.number <= self.number]
        return [s for stage in stages for s in stage.steps if s.kind.in_ramp and s.finished]

    def step(self, name: str) -> Step:
        """Return the step of that name. Raises NoEvidence unless it ran to its end."""
        for step in self.saved.steps:
            if step.name == name and step.finished:
                return step
        raise self.lacks(f"its {name} step")

    def transcripts(self, outcomes: Iterable[Outcome] | None = None) -> list[Transcript]:
        """Return outcomes with their whole ``prompt`` and ``text``. By default, the main step's.

        Each call reads records.jsonl once, so ask for many outcomes at a time.
        """
        keys = [outcome.key for outcome in (self.main.outcomes if outcomes is None else outcomes)]
        found = read_transcripts(self.folder, set(keys)) if self.folder else {}
        if not found.keys() >= set(keys):
            raise NoEvidence("No evidence: the run's records.jsonl lacks some of these answers.")
        return [found[key] for key in keys]

    def lacks(self, what: str) -> NoEvidence:
        why = (self.saved.failure or "It was not run.").partition("\n")[0]
        return NoEvidence(f"No evidence: stage {self.number} did not finish {what}. {why}")


def planned_stages(run: Run) -> list[StageEvidence]:
    """Return every stage of the plan, also those after the last that was asked for."""
    return [StageEvidence(run, stage.number) for stage in run.plan]


def asked_stages(run: Run) -> list[StageEvidence]:
    return planned_stages(run)[: run.through]


def answered_stages(run: Run, folder: Path | None = None) -> list[StageEvidence]:
    """Return the stages whose main step finished."""
    return [
        StageEvidence(run, stage.number, folder)
        for stage in run.stages
        if any(step.kind is MAIN and step.finished for step in stage.steps)
    ]


def forecast_stage(run: Run) -> StageEvidence:
    return StageEvidence(run, StageEvidence(run, 1).ahead.forecast_number)
