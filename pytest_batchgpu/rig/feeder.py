"""Keeps an engine at one batch size, and watches it for a stall."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.load import GaugeReading
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.routes.table import request_for
from pytest_batchgpu.settings.schema import Feed
from pytest_batchgpu.tasks import all_to_end, first_to_end

_TICK_S = 0.1
_TURNS_TO_FILL = 16


@dataclass(frozen=True)
class LoadPattern:
    """How requests are sent to an engine."""

    batch_size: int
    feed: Feed = "continuous"
    arrival_rate: float | None = None
    """Requests a second, at random moments. Latency then counts from each one's own moment."""
    seed: int = 0
    chunk_size: int | None = None
    """Concurrent callers each submit this many, and their records share the batch."""


class Sent(NamedTuple):
    """A request and its reply. Reading that can be slow, so it is left to another thread."""

    position: int
    started: float
    request: Request
    reply: Reply


@dataclass
class Observed:
    """The engine's load and the harness's lag, while requests ran."""

    peak_in_flight: int = 0
    readings: list[GaugeReading] = field(default_factory=list)
    lags: list[float] = field(default_factory=list)
    """How late this event loop woke, at each tick. Timestamps are late by as much."""


class Feeder:
    """Keeps a batch of requests in flight, and never retries one.

    In the usual pattern, each of ``batch_size`` lanes sends its next request as soon as its last
    has ended. Beside the lanes, one task watches for a stall and another reads the engine's gauges.
    """

    def __init__(
        self,
        engine: Engine,
        pattern: LoadPattern,
        emit: Callable[[Sent], None],
        observed: Observed,
    ) -> None:
        self._engine = engine
        self._pattern = pattern
        self._emit = emit
        self._observed = observed
        self._in_flight = self._finished = 0
        self._failed = False
        self._starting = asyncio.Semaphore(math.ceil(pattern.batch_size / _TURNS_TO_FILL))

    async def run(self, bodies: Iterable[Body], stall_timeout_s: float, poll_s: float) -> None:
        """Emit one result for each body. Raises EngineError if the engine dies or stalls."""
        await self._read_gauges()  # Counters such as preemptions are measured from both ends.
        await first_to_end(
            self._feed(enumerate(bodies)), self._watch(stall_timeout_s), self._poll(poll_s)
        )
        await self._read_gauges()
        if self._failed:
            await self._engine.check()

    async def _feed(self, requests: Iterator[tuple[int, Body]]) -> None:
        size = self._pattern.batch_size
        if rate := self._pattern.arrival_rate:
            rng = random.Random(self._pattern.seed)
            gaps = (rng.expovariate(rate) for _ in itertools.count())
            due = itertools.accumulate(gaps, initial=time.monotonic())
            scheduled = ((*request, moment) for request, moment in zip(requests, due, strict=False))
            await all_to_end(self._lane(scheduled) for _ in range(size))
        elif self._pattern.chunk_size:
            slots = asyncio.Semaphore(size)
            chunks = _batched(requests, self._pattern.chunk_size)
            await all_to_end(self._caller(chunk, slots) for chunk in chunks)
        elif self._pattern.feed == "waves":
            for wave in _batched(requests, size):
                await all_to_end(self._send(*request, None) for request in wave)
        else:
            at_once = ((*request, None) for request in requests)
            await all_to_end(self._lane(at_once) for _ in range(size))

    async def _caller(self, chunk: list[tuple[int, Body]], slots: asyncio.Semaphore) -> None:
        async def submit(position: int, body: Body) -> None:
            async with slots:
                await self._send(position, body, None)

        await all_to_end(submit(*request) for request in chunk)

    async def _lane(self, requests: Iterator[tuple[int, Body, float | None]]) -> None:
        for position, body, due in requests:
            if due is not None:
                await asyncio.sleep(due - time.monotonic())
            await self._send(position, body, due)

    async def _send(self, position: int, body: Body, due: float | None) -> None:
        self._in_flight += 1
        self._observed.peak_in_flight = max(self._observed.peak_in_flight, self._in_flight)
        # Start only a few requests in each turn of the loop. In a burst, each would be charged
        # with the time that we take to open all the others' connections.
        async with self._starting:
            await asyncio.sleep(0)
        request = request_for(body, timed=True)
        started = time.monotonic()
        reply = await self._engine.send(request)
        self._in_flight -= 1
        self._finished += 1
        if due is not None and due < started:
            reply.latency_s += started - due
            if reply.ttft_s is not None:
                reply.ttft_s += started - due
            started = due
        self._failed |= reply.status != 200
        self._emit(Sent(position, started, request, reply))

    async def _watch(self, stall_timeout_s: float) -> None:
        seen = -1
        moved_at = time.monotonic()
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            self._observed.lags.append(max(0.0, now - before - _TICK_S))
            progress = self._engine.progress + self._finished
            if progress != seen or not self._in_flight:
                seen = progress
                moved_at = now
            elif now - moved_at > stall_timeout_s:
                await self._engine.check()
                raise EngineError(
                    f"The engine stalled: it produced nothing for {units.duration(stall_timeout_s)}"
                    f" with {units.count(self._in_flight, 'request')} in flight. If it is only"
                    f" slow, raise stall_timeout.{self._engine.log_tail()}"
                )

    async def _poll(self, interval_s: float) -> None:
        # Look often at first, so that even a short step is seen while its batch is full.
        for pause in itertools.chain([0.02] * 5, itertools.repeat(interval_s)):
            await asyncio.sleep(min(pause, interval_s))
            await self._read_gauges()

    async def _read_gauges(self) -> None:
        in_flight = self._in_flight
        if gauges := await self._engine.gauges():
            self._observed.readings.append(GaugeReading(gauges, min(in_flight, self._in_flight)))


def _batched(requests: Iterator[tuple[int, Body]], size: int) -> Iterator[list[tuple[int, Body]]]:
    while batch := list(itertools.islice(requests, size)):
        yield batch
