"""Runs one step: sends its records, scores each answer, and saves it at once."""

import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import msgspec

from pytest_batchgpu.analysis.flaws import marks_of
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.load import summarise_load
from pytest_batchgpu.evidence.run import Stage
from pytest_batchgpu.evidence.steps import Outcome, Step, Transcript
from pytest_batchgpu.evidence.writer import RunWriter
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.rig.feeder import LoadPattern, Observed
from pytest_batchgpu.rig.handle import EngineHandle, TimedReply
from pytest_batchgpu.rig.watchdog import Watchdog
from pytest_batchgpu.routes.exchange import Body, Reply
from pytest_batchgpu.routes.requests import prompt_length, prompt_text
from pytest_batchgpu.routes.table import Route, route_of
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.stages.kept_tokens import KeptTokens
from pytest_batchgpu.stages.thinking import Thinking
from pytest_batchgpu.stats import percentile
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Score
from pytest_batchgpu.workload.workload import Workload

_KEPT_CHARS = 80


class Task(NamedTuple):
    """One request to make."""

    record: Record
    padding: str = ""
    """Text to put in front of the question."""
    lap: int = 0
    """How many times this step has sent the record before. A sweep does not count from 0."""

    @property
    def id(self) -> str:
        return f"{self.record.id}#{self.lap}" if self.lap else self.record.id

    @property
    def is_padded(self) -> bool:
        """A later lap has only a tag in front."""
        return bool(self.padding) and not self.lap


class Meter(Protocol):
    def show(self, label: str, done: int, total: int | None, unit: str = "records") -> None: ...


class Recorder:
    """Turns a step's tasks into lines of records.jsonl.

    It builds each request as the feeder makes room for it. Each result is scored, redacted and
    written at once. The step keeps the outcome without its text.
    """

    def __init__(
        self,
        workload: Workload,
        writer: RunWriter,
        sampler: Sampler,
        watchdog: Watchdog,
        meter: Meter,
        redact: Redactor,
    ) -> None:
        self._workload = workload
        self._writer = writer
        self._sampler = sampler
        self._watchdog = watchdog
        self._meter = meter
        self._redact = redact
        self._scoring_error: InputError | None = None
        self.thinking = Thinking()
        self.kept_tokens = KeptTokens()
        self.replies: dict[str, Reply | None] = {}
        """The main step's reply is kept for each record whose id is a key here."""

    @contextmanager
    def measuring(self, stage: Stage, step: Step) -> Iterator[None]:
        """Add a step to its stage, and sample the block. An error leaves the step unfinished."""
        if not any(each is step for each in stage.steps):  # A gathered step runs in rounds.
            stage.steps.append(step)
        step.finished = False
        self._writer.save()
        with self._sampler.measure() as measurement:
            started_s = self._sampler.now()
            step.started_s = step.started_s or started_s
            cpu = time.process_time()
            try:
                yield
            finally:
                ended = max((o.ended_s for o in step.outcomes), default=self._sampler.now())
                step.elapsed_s += max(ended - started_s, 1e-6)
                wall_s = self._sampler.now() - started_s
                step.harness_cpu = (time.process_time() - cpu) / wall_s
        step.usage = measurement.summary
        self._watchdog.check()
        if self._scoring_error:
            raise self._scoring_error
        step.finished = True
        self._writer.save()

    def send(
        self,
        stage: Stage,
        step: Step,
        tasks: Iterable[Task],
        pattern: LoadPattern,
        engine: EngineHandle,
    ) -> None:
        in_flight: dict[int, tuple[Task, Body]] = {}
        routes: set[Route] = set()

        def bodies() -> Iterator[Body]:
            for position, task in enumerate(tasks):
                body = self._workload.prompter.body(task.record, task.padding)
                in_flight[position] = task, body
                routes.add(route_of(body))
                yield self.kept_tokens.asking(body, step, task.id, padded=task.is_padded)

        observed = Observed()
        name = f"stage {stage.number} {step.name}" if stage.number else "sweep"
        label = f"{name}, batch {step.batch_size}"
        total = None if step.kind.repeats_records else len(step.ids)
        self._meter.show(label, len(step.outcomes), total)
        for result in self.thinking.once_certain(engine.stream(bodies(), pattern, observed)):
            task, body = in_flight.pop(result.position)
            line = self._transcript(stage, step, result, task, body)
            self._writer.record(line)
            step.outcomes.append(msgspec.convert(line, Outcome, from_attributes=True))
            if step.kind is MAIN and task.id in self.replies:
                self.replies[task.id] = result.reply
            # The ids would still spell a secret that was taken out of the text.
            tokens = result.completion.tokens if line.text == result.completion.text else None
            if tokens and self.kept_tokens.wanted and not line.error:
                self.kept_tokens.add(step.outcomes[-1], tokens, body)
            self._meter.show(label, len(step.outcomes), total)
        step.peak_in_flight = max(step.peak_in_flight, observed.peak_in_flight)
        step.harness_lag_s = percentile(observed.lags or [0.0], 99)
        # A request that writes no tokens is over before the engine ever counts it as running.
        if any(route.limit_field for route in routes):
            step.load = summarise_load(observed.readings, step.batch_size)
        if step.failed:
            step.log_tail = self._redact(engine.engine.log_tail())

    def _transcript(
        self, stage: Stage, step: Step, result: TimedReply, task: Task, body: Body
    ) -> Transcript:
        record = task.record
        completion = result.completion
        text = completion.text
        error = completion.error
        score = Score(None, None if record.answer is None else False)
        scorer = self._workload.scorer
        thinking = self.thinking.was_cut_off(completion)
        if error is None and not thinking:
            try:
                score = scorer.score(text, record)
            except InputError as failure:  # Finish the step first, so that no text is lost.
                self._scoring_error = self._scoring_error or failure
        started = result.started - self._sampler.origin
        expected = self._workload.expected(record)
        numbers = route_of(body).limit_field is None
        whole_prompt = prompt_text(body)
        marks = None if error or numbers else marks_of(body, whole_prompt, completion.every_choice)
        text = self._redact(text)
        return Transcript(
            stage=stage.number,
            step=step.name,
            id=task.id,
            text=text,
            prompt=self._redact(whole_prompt),
            correct=score.correct,
            error=error and self._redact(error),
            latency_s=None if error else round(completion.latency_s, 6),
            answer=score.answer and self._redact(score.answer)[:_KEPT_CHARS],
            expected=expected and expected[:_KEPT_CHARS],
            started_s=round(started, 6),
            ended_s=round(started + completion.latency_s, 6),
            ttft_s=None if completion.ttft_s is None else round(completion.ttft_s, 6),
            finish_reason=completion.finish_reason,
            prompt_tokens=completion.prompt_tokens,
            output_tokens=completion.output_tokens,
            prompt_chars=prompt_length(body),
            output_chars=len(text),
            text_hash=zlib.crc32(text.encode()),
            ending=text[-_KEPT_CHARS:],
            replica=completion.replica,
            model=completion.model and sys.intern(self._redact(completion.model)),
            asked_model=body.get("model"),
            numbers=numbers,
            marks=marks,
            thinking=thinking,
            fields=scorer.fields(score, record),
            lap=task.lap,
            padded=task.is_padded,
        )
