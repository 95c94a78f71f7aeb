"""The server that a job under test calls. It counts calls, holds responses back, and replays."""

import asyncio
from collections.abc import Mapping, Sequence

import msgspec
from aiohttp import web

from pytest_batchgpu.crash.calls import Calls
from pytest_batchgpu.crash.faults import Faults
from pytest_batchgpu.crash.progress import TrialProgress
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.http.frontend import Frontend, read_body, respond
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.routes.exchange import Body, Reply, Request, error_reply

_UNAVAILABLE = error_reply(503, "the engine is unavailable")


class Proxy(Frontend):
    """Stands between a job and the engine, for all the job's trials.

    Each distinct request reaches the engine once, and its reply is kept for later trials.
    A response waits while a stop is due, so that the stop finds the job at a known place.
    """

    def __init__(self, engine: Engine, models: Sequence[str], calls: Calls) -> None:
        super().__init__(engine, models)
        self.calls = calls
        self.engine_error: EngineError | None = None
        self.down = False
        self.known: Mapping[str, Reply] = {}
        """Replies that the engine gave before, by record."""
        self._replies: dict[bytes, asyncio.Task[Reply]] = {}
        self._generation = 0
        self.follow(TrialProgress(0), Faults(0), {})

    async def stop(self) -> None:
        await super().stop()
        for reply in self._replies.values():
            reply.cancel()
        await asyncio.gather(*self._replies.values(), return_exceptions=True)

    def follow(self, progress: TrialProgress, faults: Faults, instead: Mapping[str, Reply]) -> None:
        """Start on a new trial. The engine's answers are replayed, or those ``instead`` of them."""
        self._progress = progress
        self._faults = faults
        self._instead = instead
        self.count = 0
        self.distinct: set[bytes] = set()

    def forget_callers(self) -> None:
        """Drop the responses that are still due to a job that has been killed."""
        self._generation += 1

    async def _call(self, request: web.Request) -> web.StreamResponse:
        progress = self._progress
        faults = self._faults
        generation = self._generation
        body = await read_body(request)
        if self.down or generation != self._generation:
            return await respond(request, _UNAVAILABLE, body)
        content = {k: v for k, v in body.items() if k not in ("stream", "stream_options", "user")}
        key = msgspec.json.encode([request.path, content], order="sorted")
        records = self.calls.records_in(body)
        self.count = arrival = self.count + 1
        self.distinct.add(key)
        for record in records:
            progress.begin(record)

        reply = await self._reply_to(key, records[0], request.path, body)
        await progress.until_responses_are_allowed()
        await faults.wait_for_its_turn(arrival)
        await progress.until_responses_are_allowed()
        if self.down or generation != self._generation:
            return await respond(request, _UNAVAILABLE, body)
        if fault := faults.due_for(records[0]):
            faults.struck |= dict.fromkeys(records, fault)
            return await faults.strike(fault, request, reply, body)
        if reply.status == 200:
            for record in records:
                progress.end(record)
        return await respond(request, reply, body)

    async def _reply_to(self, key: bytes, record: str, path: str, body: Body) -> Reply:
        if self._instead:  # A probe never reaches the engine, even with a prompt that is new.
            return self._instead.get(record) or next(iter(self._instead.values()))
        if key not in self._replies:
            self._replies[key] = asyncio.create_task(self._ask(key, record, path, body))
        return await asyncio.shield(self._replies[key])

    async def _ask(self, key: bytes, record: str, path: str, body: Body) -> Reply:
        try:
            reply = self.known.get(record) or await self._engine.send(Request(path, body))
        except EngineError as error:
            self.engine_error = error
            reply = _UNAVAILABLE
        if reply.status == 200:
            self.calls.add(path, body, reply)
        else:
            del self._replies[key]  # Failures are not replayed: a retry reaches the engine.
        return reply
