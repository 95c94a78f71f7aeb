"""Tells the user how a job is going: on the terminal, and in its status file."""

import asyncio
import contextlib
import itertools
import sys

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.night.caller import Caller
from pytest_batchgpu.night.tracker import Tracker
from pytest_batchgpu.report.progress import ProgressMeter
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import escape_controls

_TICK_S = 0.2
_TICKS_BETWEEN_SAVES = 5


class Console:
    def __init__(self, tracker: Tracker, redact: Redactor) -> None:
        self._tracker = tracker
        self.redact = redact
        self._meter = ProgressMeter(_to_stderr, live=sys.stderr.isatty())
        self._told: set[str] = set()

    def say(self, *messages: str) -> None:
        for message in messages:
            self._meter.clear()
            _to_stderr(f"batchgpu: {escape_controls(self.redact(message))}\n")

    def give_up(self, reason: str) -> None:
        self._tracker.status.reason = self.redact(reason)
        self.say(reason)

    async def keep_saving(self) -> None:
        """Keep the status fresh while the engine starts."""
        while True:
            self._tracker.save()
            await asyncio.sleep(_TICK_S * _TICKS_BETWEEN_SAVES)

    async def follow(self, engine: Engine, caller: Caller, stopping: asyncio.Event) -> None:
        """Show the progress, and say each piece of news once. It never returns."""
        told = self._told
        for tick in itertools.count():
            status = self._tracker.update()
            outage = caller.outage
            if not stopping.is_set():
                status.state = "paused" if outage else "running"
                status.reason = outage
            losses = engine.losses if isinstance(engine, Pool) else ()
            news = {loss: f"{loss}\nIts records go to the other replicas." for loss in losses}
            if outage:
                news["outage"] = f"The server fails, so the job pauses and probes it: {outage}"
            if tick % _TICKS_BETWEEN_SAVES == 0:
                news |= status.warnings()
                self._tracker.save()
            self.say(*(news[name] for name in news if name not in told))
            told.update(news)
            finished = status.done + status.failed
            self._meter.show("batchgpu", finished, finished + (status.left or 0))
            await asyncio.sleep(_TICK_S)


def _to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):  # A log on the full disk must not stop the job's exit.
        print(text, end="", file=sys.stderr, flush=True)
