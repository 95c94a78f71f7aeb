"""A passed run, as the night reads it: its settings, its pace and its answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_batchgpu.checks.canaries import Controls
from pytest_batchgpu.checks.conclusion import conclude, judge_again
from pytest_batchgpu.checks.pairs import pairing
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.errors import InputError, NoEvidence
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.first_verdicts import read_first_verdicts
from pytest_batchgpu.evidence.lengths import Lengths
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.evidence.requests import read_requests
from pytest_batchgpu.evidence.stage import StageEvidence, forecast_stage
from pytest_batchgpu.forecast.model import job_model
from pytest_batchgpu.forecast.simulation import simulate
from pytest_batchgpu.night.status import Rehearsed
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.table import route_of, without_url
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.window import Night
from pytest_batchgpu.stats import percentile, wilson
from pytest_batchgpu.text import abbreviate

_FEWEST_CANARIES = 10


class Canary(NamedTuple):
    id: str
    path: str
    body: Body


class Rehearsal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.run = read_run(folder)
        session = read_session(folder)
        standing = read_first_verdicts(folder, self.run)
        found = conclude(self.run, session, judge_again(self.run, session, folder, standing))
        if found.verdict != "pass":
            raise InputError(
                f"The rehearsal in {folder} did not pass: its verdict is {found.verdict}."
                f" {found.reason} Rehearse again, or leave --rehearsal out."
            )
        stages = self.run.plan[: self.run.through]
        largest = max(reversed(stages), key=lambda stage: stage.batch_size)
        self.batch_size = largest.batch_size
        self._stage = StageEvidence(self.run, largest.number, folder)
        self._paced_by = forecast_stage(self.run)
        outcomes = [o for stage in self.run.stages for step in stage.steps for o in step.answered]
        named = {name for each in outcomes for name in (each.model, each.asked_model)}
        self.models = {name for name in (self.run.fingerprint.model, *named) if name}

    def figures(self, lengths: Sequence[int]) -> Rehearsed:
        """Return what to expect of a job whose prompts have these lengths."""
        step = self._paced_by.pace_step
        total = len(step.outcomes)
        return Rehearsed(
            folder=str(self.folder),
            forecast_s=self._forecast_s(lengths),
            records=total,
            cut_off_share=sum(each.finish_reason == "length" for each in step.outcomes) / total,
            invalid_share=len(step.failed) / total,
        )

    def refuse_other_models(self, names: Collection[str]) -> None:
        if others := sorted(set(names) - self.models):
            raise InputError(self.other_model(abbreviate(others)))

    def refuse_another_revision(self, info: EngineInfo) -> None:
        rehearsed = self.run.fingerprint.revision
        if rehearsed and info.revision and rehearsed != info.revision:
            raise InputError(self.other_model(f"its revision {info.revision}, not {rehearsed}"))

    def other_model(self, found: str) -> str:
        return (
            f"The model changed: {self.run.fingerprint.model} was rehearsed, and this job has"
            f" {found}. Serve the rehearsed model, or rehearse this one."
        )

    def _forecast_s(self, lengths: Sequence[int]) -> float | None:
        """Return the median time for prompts of these lengths, once the engine has started."""
        stage = self._paced_by
        real = Lengths.of(lengths, self.batch_size)
        window = Window(records=len(lengths), model_load=0)
        try:
            job = job_model(stage, stage.pace_step, window, Night(math.inf, 0, None, UTC))
        except NoEvidence:
            return None
        job = replace(job, job_slowdown=1, job_error=0, deadline_s=0)
        job = replace(job, load_s=0, measured_start_s=0, output_s=0, handling_s=0)
        job = replace(job, lengths=np.array(real.by_size), last_lengths=np.array(real.last, float))
        return percentile(simulate(job).finish_s, 50)

    def canaries(self) -> tuple[list[Canary], Controls] | None:
        """Return the records to send again, and their answers at the largest batch size."""
        stage = self._stage
        main = self._stage.main
        bodies = {each.id: each.body for each in read_requests(self.folder)}
        answered = {outcome.id: outcome for outcome in main.answered}
        chosen = [answered[id_] for id_ in bodies if id_ in answered]
        if len(chosen) < _FEWEST_CANARIES:
            return None
        pairs = filter(None, map(pairing(stage, main), chosen))
        earlier = Answers.of(stage, (pair.before for pair in pairs))
        canaries = [
            Canary(each.id, route_of(bodies[each.id]).path, without_url(bodies[each.id]))
            for each in chosen
        ]
        invalid = wilson(len(main.failed), len(main.outcomes), 0.9)[1] if main.failed else 0
        greedy = self.run.fingerprint.is_greedy
        controls = Controls(Answers.of(stage, chosen), earlier, greedy=greedy, invalid_rate=invalid)
        return canaries, controls
