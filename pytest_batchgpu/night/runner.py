"""Keeps an engine full of a batch's unfinished records, and saves each result once."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from pytest_batchgpu import units
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.night.caller import RATE_LIMITED, Call, Caller
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.night.progress import TODO
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.logprobs import without_tokens
from pytest_batchgpu.routes.requests import prompt_text
from pytest_batchgpu.tasks import all_to_end, first_to_end

if TYPE_CHECKING:
    from pytest_batchgpu.night.verifier import Verifier

SYNC_INTERVAL_S = 1.0
FIRST_BACKOFF_S = 0.25
MAX_BACKOFF_S = 30.0
_429S_BEFORE_A_PROBE = 2
_429S_TO_FAIL = 5


class _Stopping(Exception):
    """The job stops, so a lane leaves what it had begun."""


class Runner:
    """Makes one pass, with a *lane* for each place in the batch.

    A lane takes a check if one is due, and otherwise the next request. It tries that until it is
    answered or has failed for good, and saves the result for each row that has that request. A
    failure that was the server's starts it afresh.
    """

    def __init__(
        self,
        caller: Caller,
        spec: JobSpec,
        options: JobOptions,
        journal: Journal,
        verifier: Verifier | None,
    ) -> None:
        """Once the job is stopping, requests in flight get the grace period, and no more begin."""
        self.caller = caller
        self._spec = spec
        self._options = options
        self._journal = journal
        self._verifier = verifier
        self._stopping = caller.stopping
        todo = journal.positions_in(TODO)
        self._groups = spec.batch.order.groups(todo)
        self._requests_left = len(spec.batch.order.distinct(todo))
        self._busy_lanes = 0
        self._lane_is_free = asyncio.Event()
        self._moved_at = time.monotonic()

    def requests_left(self) -> int:
        return self._requests_left

    async def run(self) -> None:
        if self._verifier:
            self._verifier.begin()
        await first_to_end(
            all_to_end(
                self._lane() for _ in range(min(self._spec.batch_size, len(self._spec.batch)))
            ),
            self._grace(),
            self._sync_and_time_out(),
        )

    async def ask_again(self, entry: Entry) -> Answer:
        calls = await self._outcome(self.caller.models.addressed(entry.request), entry)
        return calls[-1].answer

    async def _lane(self) -> None:
        while not self._stopping.is_set():
            if task := self._next_task():
                self._busy_lanes += 1
                with contextlib.suppress(_Stopping):
                    await task()
                self._busy_lanes -= 1
                self._moved_at = time.monotonic()
                self._lane_is_free.set()
            elif self._verifier and self._busy_lanes:  # What they find may call for more checks.
                self._lane_is_free.clear()
                await self._lane_is_free.wait()
            else:
                return

    def _next_task(self) -> Callable[[], Awaitable[None]] | None:
        if self._verifier and (check := self._verifier.next_task()):
            return functools.partial(check, self)
        group = next(self._groups, None)
        return None if group is None else functools.partial(self._finish, group)

    async def _finish(self, positions: Sequence[int]) -> None:
        """Answer rows that share a request. One that the answer does not fit asks for itself."""
        shared: Call | None = None
        for position in positions:
            entry = self._spec.batch[position]
            if shared is None or shared.answer.fault or self._fault_in(shared.answer, entry):
                shared = await self._answer(entry, positions)
            model = self.caller.models.asked_in(entry.body)
            self._journal.write(entry, shared.reply, shared.answer, model, shared.server)
            if self._verifier:
                self._verifier.saved(position, shared.answer)
        self._requests_left -= 1
        if self._verifier:
            self._verifier.finished_a_request()

    async def _answer(self, entry: Entry, positions: Sequence[int]) -> Call:
        """Return the last call for a row, with its reply as it is to be saved."""
        own = self.caller.models.addressed(entry.request)
        request = self._verifier.asking(own, positions) if self._verifier else own
        calls = await self._outcome(request, entry)
        last = calls[-1]
        body = last.reply.body
        if self._verifier:
            self._verifier.count_a_first_try(calls[0].answer)
        if last.answer.tokens and request is not own:
            last.answer.tokens.replica = last.reply.replica
            body = without_tokens(body, own.body)
        if last.answer.fault is not None:
            body = self.caller.redact.json(body)
        return (
            last if body is last.reply.body else last._replace(reply=Reply(last.reply.status, body))
        )

    async def _outcome(self, request: Request, entry: Entry) -> list[Call]:
        """Return the attempts that count: those of which the server cannot be the cause."""
        had_a_second_chance = False
        while True:
            calls = await self._attempts(request, entry)
            last = calls[-1]
            if not last.answer.fault or _is_surely_the_records(last):
                self._moved_at = time.monotonic()
                return calls
            if not await self.caller.server_was_down(calls[0]):
                # The server may have come back before any probe.
                if had_a_second_chance or not self.caller.was_a_burst(last, len(calls)):
                    return calls
                had_a_second_chance = True

    def _fault_in(self, answer: Answer, entry: Entry) -> str | None:
        fault = self._spec.check.fault(prompt_text(entry.body), answer.choices, entry.record)
        return fault and self.caller.redact(fault)

    async def _attempts(self, request: Request, entry: Entry) -> list[Call]:
        """Try until it is answered or is out of attempts.

        A 429 uses up no attempt. It ends them only if it keeps coming for this record alone.
        """
        calls: list[Call] = []
        limited: list[Call] = []
        for tries in itertools.count():
            if self._stopping.is_set():
                break
            call = await self.caller.send(request, after_a_429=bool(limited))
            if call.answer.fault is None and (fault := self._fault_in(call.answer, entry)):
                call.answer.fault = fault
                is_the_same = any(each.answer.choices == call.answer.choices for each in calls)
                calls.append(call._replace(was_rejected=True))
                if is_the_same or len(calls) >= self._options.attempts:
                    return calls
                continue
            if call.reply.status == RATE_LIMITED:
                limited = await self._limited_alone([*limited, call])
                if len(limited) >= _429S_TO_FAIL:
                    return [*calls, call]
            else:
                limited = []
                calls.append(call)
                if not _is_retryable(call) or len(calls) >= self._options.attempts:
                    return calls
            backoff = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(tries, 20))
            await self.caller.pause(
                max(call.reply.retry_after_s or 0, backoff * random.uniform(0.5, 1))
            )
        raise _Stopping

    async def _limited_alone(self, limited: list[Call]) -> list[Call]:
        """Of a record's 429s in a row, return the latest during which no other was limited."""
        if len(limited) <= _429S_BEFORE_A_PROBE:
            return limited
        if await self.caller.others_were_limited(limited[-1], since=limited[0].ended_at):
            return limited[-1:]
        return limited

    async def _grace(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(self._options.grace)

    async def _sync_and_time_out(self) -> None:
        """Sync the journal every second, and raise if the engine has stopped finishing records."""
        left = self._journal.left
        patience = self._options.patience
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            if left != self._journal.left:
                left = self._journal.left
                await asyncio.to_thread(self._journal.sync)
            elif time.monotonic() - self._moved_at > patience:
                fault = self.caller.last_fault
                cause = f" The last fault: {fault}." if fault else ""
                raise EngineError(
                    f"No record finished for {units.duration(patience)}.{cause} If the engine is"
                    f" only slow, raise --patience.{self.caller.engine.log_tail()}"
                )


def _is_retryable(call: Call) -> bool:
    return bool(call.answer.fault) and call.reply.retryable and not _ran_out_of_tokens(call)


def _is_surely_the_records(failed: Call) -> bool:
    """Whether a failure needs no witness. A 429 that is final has had its probes."""
    return failed.was_rejected or _ran_out_of_tokens(failed) or failed.reply.status == RATE_LIMITED


def _ran_out_of_tokens(call: Call) -> bool:
    return call.answer.model_ran and call.answer.is_cut_off
