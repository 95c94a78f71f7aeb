"""Runs a stage: its steps in the table's order, and the crash trials."""

import math
import pkgutil
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec import structs

from pytest_batchgpu import checks
from pytest_batchgpu.checks.definition import Gate
from pytest_batchgpu.checks.table import gates_at
from pytest_batchgpu.crash.harness import CrashHarness
from pytest_batchgpu.errors import Dropped, EngineError, InputError, OutOfTime, explain
from pytest_batchgpu.evidence.run import Run, Stage
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.plan.steps import MAIN, SOAK, StepKind
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.rig.rig import Rig
from pytest_batchgpu.rig.watchdog import Watchdog
from pytest_batchgpu.routes.exchange import Reply
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.fingerprint import describe_engine, hashed_texts
from pytest_batchgpu.stages.gathering import Gatherer, Rounds
from pytest_batchgpu.stages.probing import add_short_answers, make_probe, score_the_baselines_probe
from pytest_batchgpu.stages.prompt_sizing import find_a_cut_prompt
from pytest_batchgpu.stages.recorder import Meter, Recorder
from pytest_batchgpu.stages.token_scores import StageScorer, abilities_of, naming_the_scoring
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.models import refuse_unless_served
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload, models_named

_WARM_UP_RECORDS = 2
_WARM_UP_TOKENS = 8
_TIMED_BATCHES = 24
_SHARE_ASKED_AGAIN = 0.1


class Tuner(Protocol):
    """The part that ``batchgpu tune`` has in a screening. Each method may raise Dropped."""

    def sweep(self, context: StepContext) -> None:
        """Try batch sizes before the first stage, and perhaps change the plan."""

    def check_answers(self, stage: StageEvidence) -> None:
        """Look at the ramp's answers before the other steps."""


@dataclass
class StageCollector:
    """Collects the evidence of each stage.

    It warms the engine up once. For a stage it runs the steps, has the quiet engine score their
    answers, crash-tests the job, and gathers more for gates that are undecided. Steps that start
    fresh engines come last, because they stop the warm one.
    """

    run: Run
    folder: Path
    settings: Settings
    workload: Workload
    rig: Rig
    sampler: Sampler
    crash_harness: CrashHarness
    recorder: Recorder
    meter: Meter
    watchdog: Watchdog
    tuner: Tuner | None = None
    _warmed: EngineHandle | None = field(default=None, init=False)

    def collect(
        self, number: int, selected: Collection[Gate], engine: Callable[[], EngineHandle]
    ) -> None:
        """Run a stage for the ``selected`` gates. What ends it early becomes its ``failure``."""
        saved = Stage(number=number, failure="The run was interrupted.")
        self.run.stages.append(saved)
        try:
            if self._warmed:  # The fixture would start a new one, and hide that this one died.
                self._warmed.check()
            warm = self._warm_up(engine())
            if self.tuner and len(self.run.stages) == 1:
                self.tuner.sweep(self._context(SOAK, StageEvidence(self.run, 0), warm))
            self._run_stage(StageEvidence(self.run, number, self.folder), selected, warm)
            saved.failure = None
        except (Dropped, EngineError, OutOfTime, InputError) as error:
            saved.failure = Redactor(self.settings)(str(error))
            if isinstance(error, InputError):
                raise
        except OSError as error:
            saved.failure = f"A system call failed: {explain(error)}"
        except Exception as error:  # A bug, perhaps in another package's engine: pytest shows it.
            saved.failure = Redactor(self.settings)(f"{type(error).__name__}: {error}")
            raise

    def _warm_up(self, engine: EngineHandle) -> EngineHandle:
        """Send a new engine a few requests, so that no step pays for its lazy set-up."""
        if engine is self._warmed:
            return engine
        if self._warmed is None and engine.settings.url is None:
            self.run.start_s = engine.start_s
        describe_engine(self.run, engine)
        self._check_the_models(engine)
        self._warmed = engine
        requests = list(map(self.workload.request, self.workload.records[-_WARM_UP_RECORDS:]))
        with self.sampler.phase("warming"):
            engine.generate(
                requests * engine.settings.replica_count,
                batch_size=self.run.plan[0].batch_size,
                max_tokens=_WARM_UP_TOKENS,
            )
            self.recorder.thinking.learn_from_the_prompt(engine.render(requests[0]))
            self.run.cut_prompt = find_a_cut_prompt(engine, self.workload)
            kept = self.recorder.kept_tokens
            kept.defaults = engine.info.defaults
            kept.limits = self.settings.limits
            if self.settings.fidelity.time_share > 0:
                self.run.scores_tokens, kept.gets_logprobs = abilities_of(engine, requests[0])
        return engine

    def _check_the_models(self, engine: EngineHandle) -> None:
        info = engine.info
        named = models_named(self.workload.records)
        refuse_unless_served(self.workload.own_models, [info.model, *info.models])
        note = f"The dataset names {abbreviate(named)}; every request goes to {info.model}."
        if len(named) > 1 and not self.workload.own_models and note not in self.run.notes:
            self.run.notes.append(note)

    def _run_stage(
        self, stage: StageEvidence, selected: Collection[Gate], engine: EngineHandle
    ) -> None:
        unwanted = {kind for gate in gates_at(stage) if gate not in selected for kind in gate.steps}
        kinds = [kind for kind in stage.planned_kinds if kind not in unwanted]
        self.recorder.kept_tokens.wanted = self.run.scores_tokens and checks.fidelity in selected
        tests_our_job = checks.resume in selected and self.settings.job.command is None
        replayed = self._job_records(stage) if tests_our_job else ()
        self.recorder.replies = dict.fromkeys(record.id for record in replayed)
        warm = [kind for kind in kinds if not kind.fresh_engines]
        scored = [kind for kind in warm if kind.in_ramp or not self.tuner]
        for kind in scored:
            self._run_step(kind, stage, engine)
            if kind is MAIN and not stage.main.answered:
                return  # Nothing further could succeed, and its gates fail for want of evidence.
        redact = Redactor(self.settings)
        scorer = StageScorer(stage, engine, self.recorder.kept_tokens, self.meter, redact)
        if checks.fidelity in selected:
            self._score_tokens(stage, engine, scorer)
        if self.tuner and (rest := warm[len(scored) :]):
            self.tuner.check_answers(stage)
            for kind in rest:
                self._run_step(kind, stage, engine)
        if checks.resume in selected:
            engine.check()
            self._run_crash_trials(stage)
        if checks.window in selected and stage.plan.rehearse:
            self._time_the_job(stage)
        engine.check()
        self._gather(stage, selected, engine, scorer)
        self.recorder.kept_tokens.clear()
        for kind in kinds:
            if kind.fresh_engines:
                self._run_step(kind, stage, engine)

    def _run_step(self, kind: StepKind, stage: StageEvidence, engine: EngineHandle) -> None:
        run = pkgutil.resolve_name(f"{__package__}.steps.{kind.runner}")
        run(self._context(kind, stage, engine))

    def _context(self, kind: StepKind, stage: StageEvidence, engine: EngineHandle) -> StepContext:
        return StepContext(
            kind, stage, self.settings, self.workload, engine, self.rig, self.sampler, self.recorder
        )

    def _gather(
        self,
        stage: StageEvidence,
        selected: Collection[Gate],
        engine: EngineHandle,
        scorer: StageScorer,
    ) -> None:
        deadline = time.monotonic() + self.watchdog.spare_s()
        rounds = Rounds(lambda kind: self._context(kind, stage, engine), scorer, deadline)
        Gatherer(stage, self.workload.records, rounds).gather([g for g in selected if g.gathers])

    def _score_tokens(
        self, stage: StageEvidence, engine: EngineHandle, scorer: StageScorer
    ) -> None:
        run = self.run
        kept = self.recorder.kept_tokens
        redact = Redactor(self.settings)
        engine.check()
        with self.sampler.phase("scoring"), naming_the_scoring():
            scorer.score_steps()
            if stage.number == 1:
                texts = hashed_texts(run, engine, self.workload.prompter)
                public = {name: redact(text) for name, text in texts.items()}
                run.probe = make_probe(stage, scorer, kept.of(stage.main), public)
                score_the_baselines_probe(run, engine, kept.of(stage.main))
        if run.probe:
            add_short_answers(run.probe, stage)

    def _job_records(self, stage: StageEvidence) -> Sequence[Record]:
        return self.workload.records[: self.settings.job.records or stage.plan.records]

    def _run_crash_trials(self, stage: StageEvidence) -> None:
        main = stage.main
        refused = {outcome.id for outcome in main.failed}  # They would fail in any job.
        records = [record for record in self._job_records(stage) if record.id not in refused]

        def show(done: int) -> None:
            self.meter.show(f"stage {stage.number} resume", done, None, "schedules")

        known = self._replies_to_replay(main)
        stage.saved.resume = self.crash_harness.test(
            self.settings, self.workload, records, main.batch_size, show, known
        )

    def _replies_to_replay(self, main: Step) -> dict[str, Reply]:
        """``batchgpu run`` asks what the main step asked, so it can have the same replies.

        The records with the shortest answers go to the engine, to try its replies unstreamed.
        """
        replies = self.recorder.replies
        by_length = sorted(main.answered, key=lambda outcome: outcome.output_length)
        known = [(each.id, reply) for each in by_length if (reply := replies.get(each.id))]
        return dict(known[math.ceil(_SHARE_ASKED_AGAIN * len(known)) :])

    def _time_the_job(self, stage: StageEvidence) -> None:
        """A job that waits for its slowest record is only as slow as the real input's tail."""
        settings = self.settings
        real = self.workload.real_input
        if not (settings.job.command and real and settings.window and settings.window.input):
            return
        step = stage.pace_step
        refused = {outcome.id for outcome in step.failed}
        records = real.sample[: _TIMED_BATCHES * step.batch_size]
        self.meter.show(f"stage {stage.number}, your job on the real input", 0, None, "")
        stage.saved.timing = self.crash_harness.time(
            structs.replace(settings, dataset=settings.window.input),
            self.workload,
            [record for record in records if record.id not in refused],
            step.batch_size,
            budget_s=max(step.elapsed_s, settings.job.time_budget),
        )
