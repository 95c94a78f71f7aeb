"""Stands between a run and an engine from another package.

It makes a reply of each Completion, times it by our own clock, puts a limit on each call, checks
what comes back, and turns any exception into an EngineError that names the method.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine, EngineSetup
from pytest_batchgpu.engines.http.responses import as_json, whole_reply
from pytest_batchgpu.engines.protocol import Completion, EngineInfo, TokenScore
from pytest_batchgpu.engines.server import ServerEngine
from pytest_batchgpu.engines.table import EngineKind
from pytest_batchgpu.errors import BatchGpuError, EngineError, locate
from pytest_batchgpu.evidence.samples import Gauges
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply, Request, failure_reply
from pytest_batchgpu.routes.table import CHAT, COMPLETIONS, for_route, route_at, streams_at
from pytest_batchgpu.settings.secrets import Redactor


def build_outside(kind: EngineKind, setup: EngineSetup) -> Engine:
    name = str(setup.settings.engine)
    with _blaming(name, "build"):
        engine = kind.build(setup)
    if not isinstance(engine, Engine):
        raise EngineError(f"The {name} engine's build returned {engine!r}. Return an Engine.")
    if not (isinstance(engine, ServerEngine) or _completes(engine)):
        raise EngineError(f"The {name} engine has no method complete. Write one.")
    return engine if type(engine) is ServerEngine else OutsideEngine(engine, setup)


class OutsideEngine(Engine):
    def __init__(self, engine: Engine, setup: EngineSetup) -> None:
        self._engine = engine
        self._settings = setup.settings
        self._name = str(setup.settings.engine)
        self._log = setup.spawn.log
        self._model = ""

    async def start(self) -> EngineInfo:
        info: EngineInfo = await self._call("start", EngineInfo)
        self._model = info.model
        return info

    async def send(self, request: Request) -> Reply:
        started = time.monotonic()
        limit_s = self._settings.request_timeout
        try:
            async with asyncio.timeout(limit_s):
                reply = await self._send(request)
        except TimeoutError:
            reply = failure_reply(504, f"no complete response in {units.duration(limit_s)}")
        reply.latency_s = time.monotonic() - started
        return reply

    async def _send(self, request: Request) -> Reply:
        route = route_at(request.path)
        is_text = streams_at(request.path)
        if isinstance(self._engine, ServerEngine) and not (is_text and _completes(self._engine)):
            reply: Reply = await self._call("send", Reply, request)
            return reply
        if route is None or not (is_text or request.timed):  # A Completion can be timed, not saved.
            return await super().send(request)
        body = for_route(request.body, route)
        return _reply_for(request, await self._call("complete", Completion, body), self._model)

    async def gauges(self) -> Gauges | None:
        found: Gauges | None = await self._call_briefly("gauges", Gauges | None)
        return found

    async def render(self, body: Body) -> str | None:
        text: str | None = await self._call_briefly("render", str | None, body)
        return text

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        found: list[TokenScore] | None = await self._call("score", list[TokenScore] | None, tokens)
        return found

    async def reset_cache(self) -> bool:
        return bool(await self._call("reset_cache", bool))

    async def check(self) -> None:
        await self._call_briefly("check", Any)

    async def stop(self) -> None:
        try:
            await self._call_briefly("stop", Any)
        except EngineError as error:  # The run still has its reports to write.
            with self._log.open("a", encoding="utf-8") as log:
                print(Redactor(self._settings)(str(error)), file=log)

    def log_tail(self) -> str:
        return self._engine.log_tail()

    @property
    def url(self) -> str | None:
        return self._engine.url

    @property
    def progress(self) -> int:
        return self._engine.progress

    @property
    def process_ids(self) -> list[int]:
        return self._engine.process_ids

    async def _call_briefly(self, method: str, returns: Any, *arguments: object) -> Any:
        limit_s = self._settings.stall_timeout
        try:
            async with asyncio.timeout(limit_s):
                return await self._call(method, returns, *arguments)
        except TimeoutError:
            raise EngineError(
                f"The {self._name} engine's {method} did not return within"
                f" {units.duration(limit_s)} (stall_timeout)."
            ) from None

    async def _call(self, method: str, returns: Any, *arguments: object) -> Any:
        with _blaming(self._name, method):
            result = await getattr(self._engine, method)(*arguments)
        try:
            plain = None if returns is Any else msgspec.to_builtins(result, builtin_types=[bytes])
            return msgspec.convert(plain, returns)
        except (TypeError, msgspec.ValidationError) as error:
            raise EngineError(
                f"The {self._name} engine's {method} returned a wrong {type(result).__name__}:"
                f" {error}. See help(pytest_batchgpu.Engine)."
            ) from None


def _completes(engine: Engine) -> bool:
    return getattr(engine.complete, "__func__", None) is not Engine.complete


def _reply_for(request: Request, result: Completion, model: str) -> Reply:
    if result.error is not None:  # It is empty if it is str(TimeoutError()).
        # We cannot tell a bad record from a passing fault, so the status asks for a retry.
        return failure_reply(500, result.error or "the engine gave no reason")
    chat = request.path != COMPLETIONS.path
    choices = [as_json(each, index, chat=chat) for index, each in enumerate(result.every_choice)]
    fields: Body = {"choices": choices}
    read = result.prompt_tokens
    written = result.output_tokens
    if read or written:
        fields["usage"] = {
            "prompt_tokens": read or 0,
            "completion_tokens": written or 0,
            "total_tokens": (read or 0) + (written or 0),
        }
    if result.tokens:
        fields["prompt_token_ids"] = result.tokens.prompt
        choices[0]["token_ids"] = result.tokens.output
    reply = whole_reply(request, result.model or request.body.get("model") or model, fields)
    reply.ttft_s = result.ttft_s
    reply.path = CHAT.path if chat else None
    return reply


@contextlib.contextmanager
def _blaming(name: str, method: str) -> Iterator[None]:
    try:
        yield
    except BatchGpuError:
        raise
    except (Exception, SystemExit) as error:
        raise EngineError(f"The {name} engine's {method} raised {locate(error)}.") from None
