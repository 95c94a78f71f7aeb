"""The ``openai`` engine: a running OpenAI-compatible server."""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from typing import Any

import msgspec

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.http import echo, stream
from pytest_batchgpu.engines.http.client import Client
from pytest_batchgpu.engines.http.dialects import Dialect, dialect_of
from pytest_batchgpu.engines.http.endpoint import Endpoint
from pytest_batchgpu.engines.http.prometheus import (
    parse_cache_config,
    parse_cache_tokens,
    parse_gauges,
)
from pytest_batchgpu.engines.http.response import Response
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.engines.scoring_limit import scoring_limit
from pytest_batchgpu.errors import EngineError, InputError
from pytest_batchgpu.evidence.samples import Gauges
from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import (
    Body,
    Reply,
    Request,
    error_reply,
    failure_reply,
    objects_in,
)
from pytest_batchgpu.routes.requests import token_limit
from pytest_batchgpu.routes.table import CHAT, COMPLETIONS, streams_at
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import HOW_TO_GIVE_A_KEY
from pytest_batchgpu.text import abbreviate

PROBE_TIMEOUT_S = 5.0
MAX_REPLY_BYTES = 30 * 2**20
"""The largest untimed response. Its saved row has to fit in a line that the audit reads."""
_REFUSALS = (400, 422)
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
_STREAM_BYTES = 2**20
_BYTES_PER_TOKEN = 2**11
"""About ten times what an event of one token takes."""
_UNSTATED_TOKENS = 32_768


class OpenAIEngine(Engine):
    """Sends requests to one server over HTTP.

    At its start it reads the server's list of models and its metrics, to learn the model's name and
    the server's dialect. A timed request is streamed where its route allows that, and the events
    are put together as a whole reply.
    """

    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        self._progress = 0
        self._settings = settings
        self._endpoint = endpoint
        self._client = Client(endpoint)
        self._decoding = asyncio.Lock()
        self._fields: Body = {"model": settings.model or ""}
        self._models: list[str] = []
        self._tag: Body = {}
        self._takes_user: bool | None = None
        self._has_gauges = False
        self._dialect = Dialect(self._ask)

    @property
    def url(self) -> str | None:
        return None if self._endpoint.url_has_secrets else str(self._endpoint)

    @property
    def progress(self) -> int:
        if self._client.streams.got_a_token():
            self._progress += 1
        return self._progress

    async def start(self) -> EngineInfo:
        cards = await self.list_models()
        model = self._choose(cards)
        self._fields = {"model": model}
        self._models = list(cards)
        metrics = (await self.get("/metrics")).body
        # SGLang's gauges get their first values with its first request.
        self._has_gauges = parse_gauges(metrics) is not None or b"sglang:" in metrics
        info = EngineInfo(
            model=model,
            models=self._models if self._models != [model] else [],
            is_a_deployment=self._endpoint.is_azure,
            cache_tokens=parse_cache_tokens(metrics),
        )
        self._dialect = await dialect_of(self._ask, cards.get(model, {}), metrics)
        await self._dialect.describe(info, cards)
        info.scoring_limit = scoring_limit(info.version, parse_cache_config(metrics))
        return info

    async def list_models(self) -> dict[str, Body]:
        """Return each model's card, by its name."""
        listing = await self.get("/v1/models")
        if listing.failure:
            raise EngineError(
                f"Cannot reach {self._endpoint}: {listing.failure}. Start the server, or correct"
                f" the URL.{self._endpoint.proxy_hint}"
            )
        if listing.status in (401, 403):
            raise EngineError(
                f"{self._endpoint} refused the request with HTTP {listing.status}."
                f" {HOW_TO_GIVE_A_KEY}."
            )
        # Azure lists the models that could be deployed, and requests name a deployment.
        if listing.status != 200 or self._endpoint.is_azure:
            return {}
        cards = objects_in(_json(listing).get("data"))
        return {str(card["id"]): card for card in cards if "id" in card}

    async def get(self, path: str, *, keep_alive: bool = False) -> Response:
        return await self._client.fetch(
            path, None, keep_alive=keep_alive, timeout_s=PROBE_TIMEOUT_S, max_bytes=MAX_REPLY_BYTES
        )

    async def send(self, request: Request) -> Reply:
        if objection := await self._dialect.objection(request, self._model_for(request.body)):
            return error_reply(400, objection)
        if not (request.timed and self._tag) or self._takes_user is False:
            return await self._send(request, {})
        reply = await self._send(request, self._tag)
        if reply.status == 200:
            self._takes_user = True
        elif reply.status in _REFUSALS and not self._takes_user:  # Some servers refuse the field.
            reply = await self._send(request, {})
            if reply.status == 200:
                self._takes_user = False
        return reply

    async def _send(self, request: Request, tag: Body) -> Reply:
        if not request.timed:
            # Let the other callers deal with their replies first. The requests then leave together,
            # which takes far less time than waking the server for each.
            await asyncio.sleep(0)
        fetching = self._fetch(request, tag)
        started = time.monotonic()
        response = await fetching
        if response.status:
            self._progress += 1
        if _is_a_stream(request, response):
            # Streams often end in a burst. Decoding one at a time lets reads be stamped between.
            async with self._decoding:
                await asyncio.sleep(0)
                chat = request.path == CHAT.path
                reply = stream.assemble(response.pieces, response.stamps, started, chat=chat)
            if response.failure:
                reply.status = 0
                reply.failure = response.failure
        elif response.is_too_large:
            reply = error_reply(413, str(response.failure))
        elif response.failure:
            reply = failure_reply(0, response.failure)
        else:
            reply = Reply(response.status, response.body, response.retry_after_s)
        reply.latency_s = response.ended - started
        return reply

    def _fetch(self, request: Request, tag: Body) -> Awaitable[Response]:
        addressed = tag | request.body | self._fields | {"model": self._model_for(request.body)}
        body = self._dialect.spell(request.path, addressed)
        for name in _STREAMING:
            body.pop(name, None)
        if request.timed and streams_at(request.path):
            body |= _STREAMING
        data = msgspec.json.encode(body)
        return self._client.fetch(
            request.path,
            data,
            keep_alive=not request.timed,
            timeout_s=self._settings.request_timeout,
            max_bytes=_largest_stream(body, len(data)) if request.timed else MAX_REPLY_BYTES,
        )

    async def gauges(self) -> Gauges | None:
        if not self._has_gauges:
            return None
        page = await self.get("/metrics", keep_alive=True)
        return None if page.failure else parse_gauges(page.body)

    async def render(self, body: Body) -> str | None:
        chat: Body = {key: body[key] for key in ("messages", "chat_template_kwargs") if key in body}
        return await self._dialect.render(chat | {"model": self._fields["model"]})

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        model = self._model_for({"model": tokens.model})
        response = await self._post(COMPLETIONS.path, echo.request(tokens) | {"model": model})
        if response.failure:
            await self.check()
        return echo.scores_in(response.body, tokens)

    async def _ask(self, path: str, body: Body | None) -> Body:
        return _json(await (self.get(path) if body is None else self._post(path, body)))

    async def _post(self, path: str, body: Body) -> Response:
        request = msgspec.json.encode(body)
        return await self._client.fetch(
            path,
            request,
            keep_alive=False,
            timeout_s=self._settings.request_timeout,
            max_bytes=_STREAM_BYTES + _BYTES_PER_TOKEN * len(request),
        )

    async def reset_cache(self) -> bool:
        nonce = secrets.token_hex(16)
        fields = self._dialect.past_the_cache(nonce)
        self._fields |= fields
        # A gateway looks a request up by its fields. This one changes nothing for the model.
        self._tag = {"user": f"batchgpu-{nonce}"}
        return bool(fields)

    async def stop(self) -> None:
        self._client.close()

    def _model_for(self, body: Body) -> str:
        """A request keeps its own model only if the server lists that."""
        if body.get("model") in self._models:
            return str(body["model"])
        return str(self._fields["model"])

    def _choose(self, models: dict[str, Body]) -> str:
        wanted = self._settings.model or self._endpoint.deployment
        if wanted is None and len(models) == 1:
            return next(iter(models))
        if wanted is None and not models:
            raise EngineError(
                f"{self._endpoint}/models lists no model."
                " Check that the URL is an OpenAI-compatible server's, or pass --gpu-model."
            )
        if wanted is None:
            raise InputError(
                f"{self._endpoint} serves {abbreviate(list(models))}. Choose one with --gpu-model."
            )
        # Some servers answer under any name, which would credit the run to the wrong model.
        if models and not {wanted, f"{wanted}:latest"} & models.keys():
            raise InputError(
                f"{self._endpoint} does not serve {wanted}. Set --gpu-model to one of:"
                f" {abbreviate(list(models))}."
            )
        return wanted


def _is_a_stream(request: Request, response: Response) -> bool:
    """Whether it holds events. A server may stream, or not, whatever it was asked."""
    if response.status != 200 or not response.pieces:
        return False
    if request.timed:
        first = next(filter(None, map(bytes.lstrip, response.pieces)), b"")
        return streams_at(request.path) and not first.startswith(b"{")
    says_so = response.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream")
    return says_so and not response.failure


def _largest_stream(body: Body, request_bytes: int) -> int:
    choices = body["n"] if isinstance(body.get("n"), int) else 1
    tokens = (token_limit(body) or _UNSTATED_TOKENS) * int(choices)
    return _STREAM_BYTES + _BYTES_PER_TOKEN * tokens + 8 * request_bytes  # It may list their ids.


def _json(response: Response) -> dict[str, Any]:
    try:
        return decode(response.body, type=dict[str, Any])
    except ValueError:
        return {}
