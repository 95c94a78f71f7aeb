"""Serves any engine on loopback as an OpenAI-compatible server."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.http.responses import as_events
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.exchange import Body, Reply, Request, error_reply


class Frontend:
    def __init__(self, engine: Engine, models: Sequence[str]) -> None:
        self.url = ""
        self._engine = engine
        self._names = list(dict.fromkeys(models))
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._models)
        app.router.add_post("/v1/{route:[a-z/_]+}", self._call)
        self._server = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )

    async def start(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        await self._server.setup()
        await web.SockSite(self._server, listener, backlog=8192).start()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    async def stop(self) -> None:
        await self._server.cleanup()

    async def _models(self, _request: web.Request) -> web.Response:
        card = {"object": "model", "created": 0, "owned_by": "batchgpu"}
        cards = [{"id": name, **card} for name in self._names]
        return web.json_response({"object": "list", "data": cards})

    async def _call(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        try:
            reply = await self._engine.send(Request(request.path, body))
        except EngineError as error:
            reply = error_reply(503, str(error).partition("\n")[0])
        return await respond(request, reply, body)


async def read_body(request: web.Request) -> Body:
    try:
        return decode(await request.read(), type=dict[str, Any])
    except ValueError:
        refusal = error_reply(400, "the request is not a JSON object").body.decode()
        raise web.HTTPBadRequest(text=refusal, content_type="application/json") from None


async def respond(
    request: web.Request, reply: Reply, body: Body, share: float = 1
) -> web.StreamResponse:
    """Send a ``share`` of a reply: as JSON, or as events if ``body`` asked for a stream."""
    response = web.StreamResponse(status=reply.status or 502)
    if reply.status == 200 and body.get("stream"):
        options = body.get("stream_options")
        usage = isinstance(options, dict) and bool(options.get("include_usage"))
        events = as_events(reply.body, include_usage=usage)
        pieces = events[: round(share * len(events))]
        response.content_type = "text/event-stream"
    else:
        pieces = [reply.body[: round(share * len(reply.body))]]
        response.content_type = "application/json"
        response.content_length = len(reply.body)
    if reply.retry_after_s is not None:
        response.headers["Retry-After"] = f"{reply.retry_after_s:.0f}"
    with contextlib.suppress(ConnectionError):  # The caller has gone.
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
    return response
