"""Keeps an engine full of a batch's unfinished records, and saves each result once."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.night.caller import RATE_LIMITED, Call, Caller
from pytest_batchgpu.night.input import BatchInput, Entry
from pytest_batchgpu.night.journal import TODO, Journal
from pytest_batchgpu.night.models import JobModels
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.tasks import all_to_end, first_to_end

if TYPE_CHECKING:
    from pytest_batchgpu.night.watch import Watch

SYNC_INTERVAL_S = 1.0
MAX_BACKOFF_S = 30.0
_429S_BEFORE_A_PROBE = 2
_429S_TO_FAIL = 5


@dataclass(frozen=True)
class Policy:
    batch_size: int = 256
    attempts: int = 5
    backoff_s: float = 0.25
    grace_s: float = 20.0
    patience_s: float = 300.0
    """How long the engine may finish nothing before the job stops."""


class Runner:
    """Runs one *lane* for each place in the batch.

    A lane takes the next unfinished record, tries it until it is answered or has failed for good,
    and saves the result. A failure that was the server's starts the record afresh. With a watch, a
    lane now and then sends a canary in place of a record.
    """

    def __init__(
        self,
        engine: Engine,
        batch: BatchInput,
        journal: Journal,
        models: JobModels,
        policy: Policy,
        redact: Redactor,
        stopping: asyncio.Event,
        watch: Watch | None = None,
    ) -> None:
        """Once ``stopping`` is set, records in flight get the grace period, and no more begin."""
        self._engine = engine
        self._batch = batch
        self._journal = journal
        self._models = models
        self._policy = policy
        self._redact = redact
        self._stopping = stopping
        self._watch = watch
        self.caller = Caller(engine, models, redact, stopping)

    async def run(self) -> None:
        todo = (each for each in self._batch if self._journal.states[each.position] == TODO)
        lanes = min(self._policy.batch_size, self._journal.left)
        await first_to_end(
            all_to_end(self._lane(todo) for _ in range(lanes)),
            self._grace(),
            self._sync_and_time_out(),
        )

    async def _lane(self, todo: Iterator[Entry]) -> None:
        watch = self._watch
        while not self._stopping.is_set():
            if watch and (canary := watch.canary_due()):
                request = Request(canary.path, self._models.addressed(canary.body))
                watch.judge(canary, await self.caller.send(request))
            elif entry := next(todo, None):
                await self._finish(entry)
            else:
                return

    async def _finish(self, entry: Entry) -> None:
        request = Request(entry.path, self._models.addressed(entry.body))
        had_a_second_chance = False
        while calls := await self._attempts(request):
            first = calls[0]
            last = calls[-1]
            if last.answer.fault and not _is_surely_the_records(last):
                if await self.caller.server_was_down(first):
                    continue
                # The server may have come back before any probe.
                if not had_a_second_chance and self.caller.was_a_burst(last, len(calls)):
                    had_a_second_chance = True
                    continue
            if self._watch:
                self._watch.see(first)
            self._save(entry, last)
            return

    async def _attempts(self, request: Request) -> list[Call]:
        """Try until it is answered or is out of attempts. Return no call if the job stops.

        A 429 uses up no attempt. It ends them only if it keeps coming for this record alone.
        """
        calls: list[Call] = []
        limited: list[Call] = []
        for tries in itertools.count():
            if self._stopping.is_set():
                break
            call = await self.caller.send(request, after_a_429=bool(limited))
            if call.reply.status == RATE_LIMITED:
                limited = await self._limited_alone([*limited, call])
                if len(limited) >= _429S_TO_FAIL:
                    return [*calls, call]
            else:
                limited = []
                calls.append(call)
                if not _is_retryable(call) or len(calls) >= self._policy.attempts:
                    return calls
            backoff = min(MAX_BACKOFF_S, self._policy.backoff_s * 2 ** min(tries, 20))
            await self.caller.pause(
                max(call.reply.retry_after_s or 0, backoff * random.uniform(0.5, 1))
            )
        return []

    async def _limited_alone(self, limited: list[Call]) -> list[Call]:
        """Of a record's 429s in a row, return the latest during which no other was limited."""
        if len(limited) <= _429S_BEFORE_A_PROBE:
            return limited
        if await self.caller.others_were_limited(limited[-1], since=limited[0].ended_at):
            return limited[-1:]
        return limited

    def _save(self, entry: Entry, call: Call) -> None:
        reply = call.reply
        if call.answer.fault is not None:
            reply = Reply(reply.status, self._redact.json(reply.body))
        self._journal.write(entry, reply, call.answer, self._models.asked_in(entry.body))

    async def _grace(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(self._policy.grace_s)

    async def _sync_and_time_out(self) -> None:
        """Sync the journal every second, and raise if the engine has stopped finishing records."""
        left = self._journal.left
        moved_at = time.monotonic()
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            if left != self._journal.left:
                left = self._journal.left
                moved_at = time.monotonic()
                await asyncio.to_thread(self._journal.sync)
            elif time.monotonic() - moved_at > self._policy.patience_s:
                fault = self.caller.last_fault
                cause = f" The last fault: {fault}." if fault else ""
                raise EngineError(
                    f"No record finished for {units.duration(self._policy.patience_s)}.{cause}"
                    f" If the engine is only slow, raise --patience.{self._engine.log_tail()}"
                )


def _is_retryable(call: Call) -> bool:
    return bool(call.answer.fault) and call.reply.retryable and not _ran_out_of_tokens(call)


def _is_surely_the_records(failed: Call) -> bool:
    """Whether a failure needs no witness. A 429 that is final has had its probes."""
    return _ran_out_of_tokens(failed) or failed.reply.status == RATE_LIMITED


def _ran_out_of_tokens(call: Call) -> bool:
    return call.answer.model_ran and call.answer.is_cut_off
