"""The part of a job that has an engine: from its start until no work is left, or the job stops."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import uvloop

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.devices import named_arguments
from pytest_batchgpu.engines.driver import refuse_an_old_driver
from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.engines.timeouts import start_in_time
from pytest_batchgpu.errors import BatchGpuError, EngineError
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo, Nvml
from pytest_batchgpu.night.caller import Caller
from pytest_batchgpu.night.console import Console
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.ledger import Ledger
from pytest_batchgpu.night.models import FallbackCameFirst, JobModels
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.night.runner import Runner
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.night.suspects import QualityLost, Repairs, Suspects
from pytest_batchgpu.night.tracker import Tracker
from pytest_batchgpu.tasks import first_to_end
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.models import refuse_unless_served

if TYPE_CHECKING:
    from pytest_batchgpu.night.rehearsal import Rehearsal
    from pytest_batchgpu.night.verifier import Verifier

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Shift:
    """Works in *passes*, each of which sends what is left and makes the checks that are due.

    Between passes, the rows that were caught are taken back. After QualityLost, so is the suspect
    stretch. If that recurs at once, the server is dropped. If it was the only one, the job stops.
    """

    def __init__(
        self,
        options: JobOptions,
        spec: JobSpec,
        journal: Journal,
        tracker: Tracker,
        console: Console,
        repairs: Repairs,
    ) -> None:
        self._options = options
        self._spec = spec
        self._settings = spec.settings
        self._journal = journal
        self._tracker = tracker
        self._console = console
        self._repairs = repairs
        self._stop = asyncio.Event()
        self._ledger: Ledger | None = None
        self._verifier: Verifier | None = None
        self._servers: dict[int | None, str] = {}
        """Their names, by their numbers, if there are several."""

    @property
    def is_unfinished(self) -> bool:
        ledger = self._ledger
        return bool(self._journal.left or (ledger and (ledger.unchecked() or ledger.to_redo)))

    def run(self, ledger: Ledger | None, until: datetime | None) -> None:
        """With a ``ledger``, the rows are verified."""
        self._ledger = ledger
        if not self.is_unfinished:
            uvloop.run(self._check_a_finished_job())
            return
        self._console.say(*self._spec.notes)
        signals = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.getsignal(number) for number in signals}
        try:
            uvloop.run(self._run_on_an_engine(until, signals))
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    async def _run_on_an_engine(
        self, until: datetime | None, signals: Iterable[signal.Signals]
    ) -> None:
        loop = asyncio.get_running_loop()
        for number in signals:
            loop.add_signal_handler(number, self._stop_because, number.name)
        if until:
            seconds = (until - datetime.now().astimezone()).total_seconds()
            if seconds <= 0:
                self._stop_because("--until has passed")
                return
            loop.call_later(seconds, self._stop_because, "--until was reached")
        engine = self._build_the_engine()
        try:
            await first_to_end(self._start(engine), self._stopped(), self._console.keep_saving())
            with self._tracker.working():
                await self._work(engine)
        finally:
            await engine.stop()

    async def _check_a_finished_job(self) -> None:
        """Refuse to hand back another model's answers. No model is loaded for that."""
        settings = self._settings
        served = named_arguments(settings).get("served_model_name", [])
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
        engine = build_engine(self._settings, spawn, machine)
        if isinstance(engine, Pool):
            engine.needs_every_member = False
        return engine

    async def _start(self, engine: Engine) -> None:
        own_models = self._spec.own_models
        try:
            info = await start_in_time(engine, self._settings)
        except EngineError as error:
            raise EngineError(self._console.redact(str(error))) from None
        self._console.say(*info.notes)
        if len(info.replicas) > 1:
            for each in info.replicas:
                self._servers[each.number] = each.place if self._settings.url else str(each)
        if self._spec.rehearsal and self._ledger:
            await self._begin_to_verify(self._spec.rehearsal, self._ledger, engine, info)
        if own_models:
            refuse_unless_served(own_models, [info.model, *info.models])
        elif others := abbreviate(sorted(self._spec.batch.models - {info.model})):
            self._console.say(f"The input names {others}; every request goes to {info.model}.")
        self._models = JobModels(self._spec, info, self._journal.origins)

    async def _begin_to_verify(
        self, rehearsal: Rehearsal, ledger: Ledger, engine: Engine, info: EngineInfo
    ) -> None:
        # The checks are slow to import.
        from pytest_batchgpu.night.differences import differences
        from pytest_batchgpu.night.rescoring import Rescoring
        from pytest_batchgpu.night.verifier import Verifier

        spec = self._spec
        rehearsal.refuse_other_models([info.model])
        rehearsal.refuse_another_revision(info)
        distinct = spec.batch.order.distinct(np.arange(len(spec.batch)))
        for difference in await differences(spec, rehearsal, engine, info, len(distinct)):
            self._console.say(f"Not as rehearsed: {difference}")
        status = self._tracker.status
        status.rehearsed = rehearsal.figures([spec.lengths[each] for each in distinct])
        rescoring = await Rescoring.of(engine, info, spec.settings, rehearsal)
        self._verifier = Verifier(
            spec,
            rehearsal,
            self._journal,
            ledger,
            rescoring,
            status.rehearsed,
            self._console.redact,
        )
        self._console.say(*self._verifier.notes)

    async def _work(self, engine: Engine) -> None:
        while self.is_unfinished and not self._stop.is_set():
            began = self._journal.now()
            try:
                await self._make_a_pass(engine)
            except EngineError as error:
                self._console.give_up(str(error))
                self._stop.set()
            except FallbackCameFirst as mistake:
                servers = self._journal.servers
                taken = sum(self._repairs.take_back(Suspects(each, began)) for each in servers)
                self._console.say(f"{mistake}, so the job redoes {units.count(taken, 'row')}.")
            except QualityLost as lost:
                self._repair(engine, lost)
            self._repairs.take_back_what_was_caught()

    async def _make_a_pass(self, engine: Engine) -> None:
        redact = self._console.redact
        caller = Caller(engine, self._models, redact, self._stop, self._servers)
        runner = Runner(caller, self._spec, self._options, self._journal, self._verifier)
        self._tracker.begin_a_pass(runner.requests_left)
        await first_to_end(runner.run(), self._console.follow(engine, caller, self._stop))

    def _repair(self, engine: Engine, lost: QualityLost) -> None:
        server = lost.suspects.server
        suspects, is_again = self._repairs.begin(lost)
        taken = units.count(self._repairs.take_back(suspects), "suspect row")
        where = f" from {server}" if server else ""
        news = f"{lost}\n{taken}{where} went to {self._spec.layout.beside('suspect')}."
        numbers = [number for number, name in self._servers.items() if number and name == server]
        if not is_again:
            self._console.say(f"{news} The job does them again.")
        elif isinstance(engine, Pool) and numbers and engine.drop(numbers[0], "It answers badly."):
            self._console.say(news)
        else:
            self._console.give_up(f"{news} Repair the engine; the same command then redoes them.")
            self._stop.set()

    async def _stopped(self) -> None:
        await self._stop.wait()

    def _stop_because(self, reason: str) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._console.give_up(f"{reason}: taking no more records, and saving those in flight.")
