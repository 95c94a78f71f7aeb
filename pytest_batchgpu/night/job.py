"""Runs a job from its start to its output."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from datetime import datetime
from typing import TYPE_CHECKING

import uvloop

from pytest_batchgpu import units
from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.driver import refuse_an_old_driver
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.engines.timeouts import start_in_time
from pytest_batchgpu.errors import BatchGpuError, EngineError, QualityLost, SaveError, explain
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo, Nvml
from pytest_batchgpu.machine.open_files import allow_connections
from pytest_batchgpu.night.canary_log import CanaryLog
from pytest_batchgpu.night.console import Console
from pytest_batchgpu.night.delivery import Delivery
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.models import FallbackCameFirst, JobModels, refuse_other_jobs
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.night.runner import Policy, Runner
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.night.tracker import Tracker
from pytest_batchgpu.night.until import parse_until
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.tasks import first_to_end
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.models import refuse_unless_served

if TYPE_CHECKING:
    from pytest_batchgpu.night.rehearsal import Rehearsal
    from pytest_batchgpu.night.watch import Watch

WORK_LEFT = 3


def run_job(options: JobOptions) -> int:
    """Run a job, or resume it. Return the command's exit status."""
    until = parse_until(options.until, datetime.now().astimezone()) if options.until else None
    spec = JobSpec(options)
    allow_connections(spec.batch_size)
    journal = Journal(spec.journal_path, spec.batch, lambda: Census(spec.read))
    job = _Job(options, spec, journal, until)
    try:
        with contextlib.closing(journal):
            job.run()
    except (SaveError, OSError) as error:
        job.give_up(explain(error) if isinstance(error, OSError) else str(error))
        return job.conclude(delivered=False)
    return job.conclude(delivered=True)


class _Job:
    """One start of a job.

    It takes back the saved rows that have to be redone, starts an engine if any work is left, and
    has a ``Runner`` send the requests. Once every row has a result, it delivers the output.
    """

    def __init__(
        self, options: JobOptions, spec: JobSpec, journal: Journal, until: datetime | None
    ) -> None:
        self._options = options
        self._spec = spec
        self._journal = journal
        self._until = until
        self._settings = spec.settings
        self._redact = Redactor(self._settings, options.input, options.output)
        self._stop = asyncio.Event()
        self._tracker = Tracker(
            spec.layout.beside("status"), journal, self._settings.window, until, spec.batch_size
        )
        self._status = self._tracker.status
        self._console = Console(self._tracker, self._redact)
        self._say = self._console.say
        self._watch: Watch | None = None
        self._canaries = CanaryLog(spec.layout.beside("canaries"), is_new=journal.is_new)

    def run(self) -> None:
        if dropped := self._journal.dropped:
            self._say(f"Dropped {units.count(dropped, 'torn line')} from the saved progress.")
        delivery = Delivery(self._spec, self._journal)
        delivery.check()
        if model := self._settings.model:  # Before the load, which can take minutes.
            models = [model, *self._spec.own_models]
            refuse_other_jobs(self._journal.origins, models, self._settings.model_aliases)
        try:
            if self._options.retry_failed:
                self._journal.withdraw(self._journal.failures())
            if wrong := self._withdraw(self._journal.older_non_answers()):
                self._say(f"It redoes {units.count(len(wrong), 'saved row')} with no real answer.")
            if self._canaries.in_doubt():
                rows = units.count(len(self._withdraw_suspects()), "suspect row")
                self._say(f"The job stopped while its quality was in doubt, so it redoes {rows}.")
            if self._journal.left:
                self._say(*self._spec.notes)
                uvloop.run(self._run_on_an_engine())
            else:
                uvloop.run(self._check_a_finished_job())
            if not self._journal.left:
                delivery.deliver()
                self._status.take(self._journal.census(), self._settings.limits)
        except BatchGpuError as error:
            self._status.state = "stopped"
            self._status.reason = self._redact(str(error))
            self._tracker.save()
            raise

    def give_up(self, reason: str) -> None:
        self._status.reason = self._redact(reason)
        self._say(reason)

    def conclude(self, *, delivered: bool) -> int:
        status = self._status
        is_finished = delivered and not self._journal.left
        status.state = "finished" if is_finished else "stopped"
        status.reason = None if is_finished else status.reason
        self._tracker.save()
        advice = "" if is_finished else " Run the same command again to resume."
        if is_finished and status.failed > len(self._spec.batch.rejected):
            advice = " Each failed row has its error; --retry-failed tries them again."
        if status.faults:
            advice += " The output is written, but its answers miss their limits."
        self._say(*status.figures(), *status.faults, status.counts() + advice)
        if not is_finished:
            return WORK_LEFT
        return 1 if status.failed or status.faults else 0

    async def _run_on_an_engine(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop_because, number.name)
        if self._until:
            seconds = (self._until - datetime.now().astimezone()).total_seconds()
            if seconds <= 0:
                self._stop_because("--until has passed")
                return
            loop.call_later(seconds, self._stop_because, "--until was reached")
        engine = self._build_the_engine()
        try:
            await first_to_end(self._start(engine), self._stopped(), self._console.keep_saving())
            if not self._stop.is_set():
                await self._work(engine)
        finally:
            await engine.stop()

    async def _check_a_finished_job(self) -> None:
        """Refuse to hand back another model's answers. No model is loaded for that."""
        settings = self._settings
        served = settings.engine_args.get("served_model_name", [])
        aliases = served if isinstance(served, list) else [served]
        info = EngineInfo(model=settings.model, aliases=aliases) if settings.model else None
        if settings.url:
            engine = self._build_the_engine()
            with contextlib.suppress(BatchGpuError):  # The server need not be there any more.
                info = await start_in_time(engine, settings)
            await engine.stop()
        if info:
            origins = self._journal.origins
            JobModels(self._spec, info, origins).refuse_a_doubtful_name(origins)

    def _build_the_engine(self) -> Engine:
        machine = GpuInfo() if self._settings.url else Nvml().info
        refuse_an_old_driver(self._settings, machine)
        spawn = SpawnOptions(self._spec.layout.beside("engine.log"))
        return build_engine(self._settings, spawn, machine)

    async def _start(self, engine: Engine) -> None:
        own_models = self._spec.own_models
        rehearsal = self._spec.rehearsal
        if rehearsal:  # Before the load, which can take minutes.
            rehearsal.refuse_other_models([*own_models, *filter(None, [self._settings.model])])
        try:
            info = await start_in_time(engine, self._settings)
        except EngineError as error:
            raise EngineError(self._redact(str(error))) from None
        self._say(*info.notes)
        if rehearsal:
            await self._begin_to_watch(rehearsal, engine, info)
        if own_models:
            refuse_unless_served(own_models, [info.model, *info.models])
        elif others := sorted(self._spec.batch.models - {info.model}):
            self._say(f"The input names {abbreviate(others)}; every request goes to {info.model}.")
        self._models = JobModels(self._spec, info, self._journal.origins)

    async def _begin_to_watch(self, rehearsal: Rehearsal, engine: Engine, info: EngineInfo) -> None:
        # The checks are slow to import.
        from pytest_batchgpu.night.differences import differences
        from pytest_batchgpu.night.watch import Watch

        rehearsal.refuse_other_models([info.model])
        rehearsal.refuse_another_revision(info)
        for difference in await differences(self._spec, rehearsal, engine, info):
            self._say(f"Not as rehearsed: {difference}")
        self._status.rehearsed = figures = rehearsal.figures(self._spec.lengths)
        self._watch = Watch(rehearsal, self._journal, self._canaries, figures, self._redact)
        self._say(*filter(None, [self._watch.blind_spot()]))

    async def _work(self, engine: Engine) -> None:
        try:
            with self._tracker.working():
                await self._send_every_request(engine)
        except EngineError as error:
            self.give_up(str(error))
        except QualityLost as lost:
            self._status.suspect = ids = self._withdraw_suspects()
            self.give_up(
                f"{lost}\n{units.count(len(ids), 'suspect row')} went to"
                f" {self._spec.layout.beside('suspect')}. Repair the engine; the same command then"
                " does them again."
            )

    async def _send_every_request(self, engine: Engine) -> None:
        given = self._options
        batch = self._spec.batch
        policy = Policy(
            self._spec.batch_size, given.attempts, grace_s=given.grace, patience_s=given.patience
        )
        latest = self._journal.latest
        while True:
            runner = Runner(
                engine,
                batch,
                self._journal,
                self._models,
                policy,
                self._redact,
                self._stop,
                self._watch,
            )
            try:
                following = self._console.follow(engine, runner.caller, self._stop)
                return await first_to_end(runner.run(), following)
            except FallbackCameFirst as mistake:
                rows = units.count(len(self._withdraw(self._journal.saved_since([latest]))), "row")
                self._say(f"{mistake}, so the job redoes {rows}.")

    def _withdraw_suspects(self) -> list[str]:
        ids = self._withdraw(self._journal.saved_since(self._canaries.in_doubt()))
        self._canaries.settle()
        return ids

    def _withdraw(self, positions: set[int]) -> list[str]:
        return self._journal.withdraw(positions, to=self._spec.layout.beside("suspect"))

    async def _stopped(self) -> None:
        await self._stop.wait()

    def _stop_because(self, reason: str) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self.give_up(f"{reason}: taking no more records, and saving those in flight.")
