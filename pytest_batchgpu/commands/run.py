"""batchgpu run"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import itertools
import signal
import sys
from datetime import datetime
from typing import TYPE_CHECKING

import uvloop

from pytest_batchgpu import units
from pytest_batchgpu.batch.canary_log import CanaryLog
from pytest_batchgpu.batch.delivery import Delivery
from pytest_batchgpu.batch.journal import Journal
from pytest_batchgpu.batch.models import FallbackCameFirst, JobModels, refuse_other_jobs
from pytest_batchgpu.batch.order import Order
from pytest_batchgpu.batch.runner import Policy, Runner
from pytest_batchgpu.batch.tracker import Tracker
from pytest_batchgpu.batch.until import parse_until
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.driver import refuse_an_old_driver
from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.engines.timeouts import start_in_time
from pytest_batchgpu.errors import BatchGpuError, EngineError, QualityLost, SaveError, explain
from pytest_batchgpu.process.child import SpawnOptions
from pytest_batchgpu.process.open_files import allow_connections
from pytest_batchgpu.report.progress import ProgressMeter
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.tasks import first_to_end
from pytest_batchgpu.telemetry.nvml import GpuInfo, Nvml
from pytest_batchgpu.text import abbreviate, escape_controls
from pytest_batchgpu.workload.models import refuse_unless_served

if TYPE_CHECKING:
    from pytest_batchgpu.batch.rehearsal import Rehearsal
    from pytest_batchgpu.batch.watch import Watch

WORK_LEFT = 3
_TICK_S, _TICKS_BETWEEN_SAVES = 0.2, 5


def main(arguments: argparse.Namespace) -> int:
    # At its default of 700, the collector spends a tenth of the CPU on the requests in flight.
    gc.set_threshold(50_000)
    until = parse_until(arguments.until, datetime.now().astimezone()) if arguments.until else None
    order = Order(arguments)
    allow_connections(order.batch_size)
    journal = Journal(order.journal_path, order.batch)
    job = _Job(arguments, order, journal, until)
    try:
        with contextlib.closing(journal):
            job.run()
    except (SaveError, OSError) as error:
        job.give_up(explain(error) if isinstance(error, OSError) else str(error))
        return job.conclude(delivered=False)
    return job.conclude(delivered=True)


class _Job:
    def __init__(
        self, arguments: argparse.Namespace, order: Order, journal: Journal, until: datetime | None
    ) -> None:
        self._arguments, self._order, self._journal, self._until = arguments, order, journal, until
        self._settings = order.settings
        self._redact = Redactor(self._settings, arguments.input, arguments.output)
        self._meter = ProgressMeter(_to_stderr, live=sys.stderr.isatty())
        self._stop = asyncio.Event()
        self._tracker = Tracker(
            order.layout.beside("status"), journal, self._settings.window, until, order.batch_size
        )
        self._status = self._tracker.status
        self._watch: Watch | None = None
        self._canaries = CanaryLog(order.layout.beside("canaries"), is_new=journal.is_new)

    def run(self) -> None:
        if dropped := self._journal.dropped:
            self._say(f"Dropped {units.count(dropped, 'torn line')} from the saved progress.")
        delivery = Delivery(self._order, self._journal)
        delivery.check()
        if model := self._settings.model:  # Before the load, which can take minutes.
            models = [model, *self._order.own_models]
            refuse_other_jobs(self._journal.origins, models, self._settings.model_aliases)
        try:
            if self._arguments.retry_failed:
                self._journal.withdraw(self._journal.failures())
            if wrong := self._withdraw(self._journal.older_non_answers()):
                self._say(f"It redoes {units.count(len(wrong), 'saved row')} with no real answer.")
            if self._canaries.in_doubt():
                rows = units.count(len(self._withdraw_suspects()), "suspect row")
                self._say(f"The job stopped while its quality was in doubt, so it redoes {rows}.")
            if self._journal.left:
                self._say(*self._order.notes)
                uvloop.run(self._run_on_an_engine())
            else:
                uvloop.run(self._check_a_finished_job())
            if not self._journal.left:
                delivery.deliver()
        except BatchGpuError as error:
            self._status.state, self._status.reason = "stopped", self._redact(str(error))
            self._tracker.save()
            raise

    def give_up(self, reason: str) -> None:
        self._status.reason = self._redact(reason)
        self._say(reason)

    def conclude(self, *, delivered: bool) -> int:
        status, is_finished = self._status, delivered and not self._journal.left
        status.state = "finished" if is_finished else "stopped"
        status.reason = None if is_finished else status.reason
        self._tracker.save()
        advice = "" if is_finished else " Run the same command again to resume."
        if is_finished and status.failed > len(self._order.batch.rejected):
            advice = " Each failed row has its error; --retry-failed tries them again."
        self._say(*status.figures(), status.counts() + advice)
        return WORK_LEFT if not is_finished else 1 if status.failed else 0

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
            await first_to_end(self._start(engine), self._stopped(), self._keep_the_status_fresh())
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
            JobModels(self._order, info, origins).refuse_a_doubtful_name(origins)

    def _build_the_engine(self) -> Engine:
        machine = GpuInfo() if self._settings.url else Nvml().info
        refuse_an_old_driver(self._settings, machine)
        spawn = SpawnOptions(self._order.layout.beside("engine.log"))
        return build_engine(self._settings, spawn, machine)

    async def _start(self, engine: Engine) -> None:
        own_models, rehearsal = self._order.own_models, self._order.rehearsal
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
        elif others := sorted(self._order.batch.models - {info.model}):
            self._say(f"The input names {abbreviate(others)}; every request goes to {info.model}.")
        self._models = JobModels(self._order, info, self._journal.origins)

    async def _begin_to_watch(self, rehearsal: Rehearsal, engine: Engine, info: EngineInfo) -> None:
        from pytest_batchgpu.batch.watch import Watch  # These are slow to import.
        from pytest_batchgpu.commands.differences import differences

        rehearsal.refuse_other_models([info.model])
        rehearsal.refuse_another_revision(info)
        for difference in await differences(self._order, rehearsal, engine, info):
            self._say(f"Not as rehearsed: {difference}")
        self._status.rehearsed = figures = rehearsal.figures(self._order.lengths)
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
                f" {self._order.layout.beside('suspect')}. Repair the engine; the same command then"
                " does them again."
            )

    async def _send_every_request(self, engine: Engine) -> None:
        given = self._arguments
        batch = self._order.batch
        policy = Policy(
            self._order.batch_size, given.attempts, grace_s=given.grace, patience_s=given.patience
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
                return await first_to_end(runner.run(), self._report(engine, runner))
            except FallbackCameFirst as mistake:
                rows = units.count(len(self._withdraw(self._journal.saved_since([latest]))), "row")
                self._say(f"{mistake}, so the job redoes {rows}.")

    def _withdraw_suspects(self) -> list[str]:
        ids = self._withdraw(self._journal.saved_since(self._canaries.in_doubt()))
        self._canaries.settle()
        return ids

    def _withdraw(self, positions: set[int]) -> list[str]:
        return self._journal.withdraw(positions, to=self._order.layout.beside("suspect"))

    async def _report(self, engine: Engine, runner: Runner) -> None:
        told: set[str] = set()
        for tick in itertools.count():
            status, outage = self._tracker.update(), runner.caller.outage
            if not self._stop.is_set():
                status.state, status.reason = "paused" if outage else "running", outage
            losses = engine.losses if isinstance(engine, Pool) else ()
            news = {loss: f"{loss}\nIts records go to the other replicas." for loss in losses}
            if outage:
                news["outage"] = f"The server fails, so the job pauses and probes it: {outage}"
            if tick % _TICKS_BETWEEN_SAVES == 0:
                news |= status.warnings()
                self._tracker.save()
            self._say(*(news[name] for name in news if name not in told))
            told.update(news)
            total = self._journal.row_count
            self._meter.show("batchgpu", total - self._journal.left, total)
            await asyncio.sleep(_TICK_S)

    async def _keep_the_status_fresh(self) -> None:
        while True:
            self._tracker.save()
            await asyncio.sleep(_TICK_S * _TICKS_BETWEEN_SAVES)

    async def _stopped(self) -> None:
        await self._stop.wait()

    def _stop_because(self, reason: str) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self.give_up(f"{reason}: taking no more records, and saving those in flight.")

    def _say(self, *messages: str) -> None:
        for message in messages:
            self._meter.clear()
            _to_stderr(f"batchgpu: {escape_controls(self._redact(message))}\n")


def _to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):  # A log on the full disk must not stop the job's exit.
        print(text, end="", file=sys.stderr, flush=True)
