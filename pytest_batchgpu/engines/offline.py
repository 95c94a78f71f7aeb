"""An engine in a worker process, with no HTTP: ``vllm`` and ``transformers``.

workers/channel.py describes the messages.
"""

import asyncio
import socket
import sys
import time
from pathlib import Path
from typing import Any

import jiter
import msgspec
from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine, EngineSetup
from pytest_batchgpu.engines.http.responses import whole_reply
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.engines.scoring_limit import scoring_limit
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.samples import Gauges
from pytest_batchgpu.machine.child import GRACE_S, Child
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply, Request, failure_reply
from pytest_batchgpu.routes.table import for_route, route_at
from pytest_batchgpu.routes.thoughts import SPECIAL_TOKENS

_WORKERS = Path(__file__).with_name("workers")
Message = dict[str, Any]


class OfflineEngine(Engine):
    """Drives a model in a worker process, over a socket pair.

    Each call gets a number and a future. One listener reads the worker's messages, and completes
    the future that each one answers.
    """

    def __init__(self, setup: EngineSetup, worker: str) -> None:
        """``worker`` names the script in workers/ that drives the engine."""
        self._settings = setup.settings
        self._spawn = setup.spawn
        self._worker = _WORKERS / worker
        self._models: list[str] = []
        self._calls = self._answers = self._tokens = 0
        self._child: Child | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._pending: dict[int, asyncio.Future[Message | None]] = {}
        self._death: str | None = None
        self._latest: Gauges | None = None
        self._fullest: Gauges | None = None

    @property
    def progress(self) -> int:
        return self._answers + self._tokens

    @property
    def process_ids(self) -> list[int]:
        return [self._child.pid] if self._child else []

    async def start(self) -> EngineInfo:
        settings = self._settings
        ours, theirs = socket.socketpair()
        with theirs:
            command = [settings.engine_python or sys.executable, str(self._worker)]
            # It has nothing to save, and vLLM's processes take seconds to exit one after another.
            self._child = Child(command, self._spawn, stdin=theirs.fileno(), grace_s=0)
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=2**28)
        self._listener = asyncio.create_task(self._listen(reader, self._child))
        try:
            loaded = await self._call(
                "load", model=settings.model, args=settings.engine_args, keep=SPECIAL_TOKENS
            )
        except EngineError:
            raise EngineError(f"The engine did not start: it {self._death}") from None
        self._models = loaded.get("models", [])
        cache = loaded.pop("cache_config", None)
        limit = None if cache is None else scoring_limit(loaded.get("version"), cache)
        return EngineInfo(model=str(settings.model), scoring_limit=limit, **loaded)

    async def send(self, request: Request) -> Reply:
        if (route := route_at(request.path)) is None:
            return await super().send(request)
        named = request.body.get("model")
        model = str(named if named in self._models else self._settings.model)
        started = time.monotonic()
        fields = await self._generate(for_route(request.body | {"model": model}, route))
        ended = time.monotonic()
        if "error" in fields:
            reply = failure_reply(fields.get("status", 400), fields["error"])
        else:
            reply = whole_reply(request, model, fields["reply"])
        if first_token_at := fields.get("first_token_at"):
            reply.ttft_s = first_token_at - started
        reply.latency_s = ended - started
        return reply

    async def _generate(self, body: Body) -> Message:
        limit = self._settings.request_timeout
        try:
            async with asyncio.timeout(limit):
                return await self._call("generate", body=body)
        except TimeoutError:
            return {"status": 504, "error": f"no complete response in {units.duration(limit)}"}

    async def gauges(self) -> Gauges | None:
        """The fullest moment since the last call, which polling alone could miss."""
        fullest = self._fullest
        self._fullest = None
        return fullest or self._latest

    async def render(self, body: Body) -> str | None:
        return (await self._call("render", body=body)).get("text")

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        prompt = [*tokens.prompt]
        output = [*tokens.output]
        answer = await self._call(
            "score", prompt=prompt, output=output, model=tokens.model, width=tokens.width
        )
        return msgspec.convert(answer.get("scores", []), list[TokenScore], str_keys=True) or None

    async def reset_cache(self) -> bool:
        self._latest = self._latest and structs.replace(self._latest, running=0, waiting=0)
        self._fullest = None
        return bool((await self._call("reset"))["done"])

    async def check(self) -> None:
        if self._death:
            raise EngineError(f"The engine died: it {self._death}")

    def log_tail(self) -> str:
        return self._child.log_tail() if self._child else ""

    async def stop(self) -> None:
        if self._child:
            await self._child.stop()
        if self._writer:
            self._writer.close()
        if self._listener:
            await self._listener

    async def _call(self, op: str, **arguments: object) -> Message:
        await self.check()
        assert self._writer, "start() comes first"
        number = self._calls = self._calls + 1
        self._pending[number] = asyncio.get_running_loop().create_future()
        try:
            if not self._writer.is_closing():
                self._writer.write(
                    msgspec.json.encode({"id": number, "op": op, **arguments}) + b"\n"
                )
            answer = await self._pending[number]
        finally:
            del self._pending[number]
        if answer is None:
            await self.check()
        return answer or {}

    async def _listen(self, reader: asyncio.StreamReader, child: Child) -> None:
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                self._receive(jiter.from_json(line))  # An embedding can hold NaN.
        except ConnectionError:
            pass
        finally:
            await child.wait(GRACE_S + 1)
            self._death = f"{child.how_it_ended()}.{child.log_tail()}"
            for future in self._pending.values():
                if not future.done():
                    future.set_result(None)

    def _receive(self, message: Message) -> None:
        if "gauges" in message:  # These keep coming from an engine that has stalled.
            self._tokens = message.get("tokens", self._tokens)
            self._latest = Gauges(**message["gauges"])
            if self._fullest is None or self._latest.running >= self._fullest.running:
                self._fullest = self._latest
        elif (future := self._pending.get(message.pop("id"))) and not future.done():
            self._answers += 1
            future.set_result(message)
