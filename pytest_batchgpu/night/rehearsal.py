"""A passed run, as the night reads it: its settings, its pace and its answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC
from functools import cached_property
from pathlib import Path

import numpy as np

from pytest_batchgpu.checks.conclusion import conclude, judge_again
from pytest_batchgpu.checks.pairs import answers_in, sampled_pairs
from pytest_batchgpu.checks.yardstick import PAIRS_TO_KNOW_THAT
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.errors import InputError, NoEvidence
from pytest_batchgpu.evidence.answers import Answers, TextPair
from pytest_batchgpu.evidence.lengths import Lengths
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.evidence.requests import MOST_REQUESTS, read_requests
from pytest_batchgpu.evidence.stage import StageEvidence, forecast_stage
from pytest_batchgpu.evidence.steps import Outcome
from pytest_batchgpu.evidence.upgrade import read_first_verdicts
from pytest_batchgpu.forecast.model import job_model, verifying_after
from pytest_batchgpu.forecast.simulation import simulate
from pytest_batchgpu.night.input import BatchInput
from pytest_batchgpu.night.recipe import change_in
from pytest_batchgpu.night.sources import Built
from pytest_batchgpu.night.status import Rehearsed
from pytest_batchgpu.routes.answer import CUT_OFF
from pytest_batchgpu.routes.constraints import schema_of
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.requests import LIMIT_FIELDS
from pytest_batchgpu.routes.table import request_for
from pytest_batchgpu.settings.schema import Settings, Window
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.window import Night
from pytest_batchgpu.stages.fingerprint import prompt_hash
from pytest_batchgpu.stats import percentile
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.keys import is_deterministic

_TOO_FEW_FOR_A_READING = PAIRS_TO_KNOW_THAT - 1
"""Answers that are paired with themselves must not make their whole text seem steady."""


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
        largest = StageEvidence(self.run, self.run.through, folder).ahead.claimed_number
        self.stage = StageEvidence(self.run, largest, folder)
        self.batch_size = self.stage.main.batch_size
        self.scorer = (self.run.fingerprint.scorer or "").partition(" ")[0]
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
            requests=len(lengths),
            cut_off_share=sum(each.finish_reason == CUT_OFF for each in step.outcomes) / total,
            invalid_share=len(step.failed) / total,
        )

    def refuse_other_models(self, names: Collection[str]) -> None:
        if others := sorted(set(names) - self.models):
            raise InputError(self.other_model(abbreviate(others)))

    def refuse_other_requests(self, settings: Settings, batch: BatchInput) -> None:
        """Refuse a prompt or a way of sampling that the run did not judge."""
        redact = Redactor(settings)
        was = self._in_force(self.run.settings, self.run.template)
        template = batch.source.recipe.parts.get("prompt.template")
        now = self._in_force(redact.settings(settings), template)
        names = [name for name in was | now if template or name.startswith("sampling")]
        if self.run.template is None:  # Older runs did not save one that they chose themselves.
            was["prompt.template"] = self.run.settings.prompt.template or template
        changes = [change_in(n, was.get(n), now.get(n)) for n in names if was.get(n) != now.get(n)]
        source = batch.source
        hashed = isinstance(source, Built) and template and prompt_hash(source.prompter)
        if not changes and hashed and hashed != self.run.fingerprint.prompt_hash:
            changes.append("prompt.examples")
        if isinstance(source, Built) and template and source.first and not changes:
            rehearsed = schema_of(self.run.fingerprint.sampling)
            if rehearsed != (sent := schema_of(source.prompter.options_for(source.first))):
                changes.append(change_in("the schema", rehearsed, sent))
        if not (changes or self.run.real_input):
            kinds = {_kind_of(request_for(each.body)) for each in read_requests(self.folder)}
            if kinds and (kind := _kind_of(batch[0].request)) not in kinds:
                changes.append(f"the requests: {' or '.join(sorted(kinds))} -> {kind}")
        if changes:
            listed = "".join(f"\n  {change}" for change in changes)
            raise InputError(
                redact(
                    f"This job's requests were not rehearsed in {self.folder}:{listed}\nGo back to"
                    " those settings, or rehearse these."
                )
            )

    @staticmethod
    def _in_force(settings: Settings, template: str | None) -> dict[str, object]:
        prompt = settings.prompt
        sampling = {n: v for n, v in settings.sampling.items() if n not in LIMIT_FIELDS}
        return {
            "prompt.template": template,
            "prompt.system": prompt.system,
            "prompt.chat": prompt.chat,
            **{f"sampling.{name}": v for name, v in ({"temperature": 0} | sampling).items()},
        }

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
        job = replace(job, verifying=verifying_after(self.run))
        job = replace(job, load_s=0, measured_start_s=0, output_s=0, handling_s=0)
        job = replace(job, lengths=np.array(real.by_size), last_lengths=np.array(real.last, float))
        return percentile(simulate(job).finish_s, 50)

    def answers(self, outcomes: Sequence[Outcome]) -> list[TextPair]:
        """Return some of the answers at the largest batch size, each paired with itself."""
        answers = Answers.of(self.stage, outcomes)
        return answers.beside(answers)

    @cached_property
    def healthy_pairs(self) -> list[TextPair]:
        """Pairs as a canary's are: ``before`` is the answer at the largest batch size."""
        pairs = sampled_pairs(self.stage, self.stage.main)[:MOST_REQUESTS]
        earlier, latest = answers_in(self.stage, pairs)
        return earlier.beside(latest)

    @cached_property
    def steady_pairs(self) -> list[TextPair]:
        """Pairs that show which labels are steady. Without any, greedy ones are taken to be."""
        if self.healthy_pairs or not self.run.fingerprint.is_greedy:
            return self.healthy_pairs
        return self.answers(self.stage.main.answered[:_TOO_FEW_FOR_A_READING])


def _kind_of(request: Request) -> str:
    """A line of a Batch file has options of its own. These are the ones that decide its checks."""
    return "deterministic" if is_deterministic(request.path, request.body) else "sampled"
