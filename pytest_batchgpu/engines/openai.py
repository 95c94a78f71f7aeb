"""The ``openai`` engine: a running OpenAI-compatible server."""

import asyncio
import email.utils
import secrets
import time
from typing import TYPE_CHECKING, Any

import msgspec

from pytest_batchgpu.engines import stream
from pytest_batchgpu.engines.prometheus import parse_gauges
from pytest_batchgpu.engines.protocol import Body, Completion, EngineInfo, Gauges, Reply, path_of
from pytest_batchgpu.engines.responses import completion_reply, error_reply
from pytest_batchgpu.engines.wire import CONNECT_TIMEOUT_S, Client, Endpoint, Response
from pytest_batchgpu.errors import EngineError, InputError
from pytest_batchgpu.evidence.samples import NodeReading
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import some

if TYPE_CHECKING:
    import aiohttp

PROBE_TIMEOUT_S = 5.0
MAX_REPLY_BYTES = 64 * 2**20


class OpenAIEngine:
    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        self.progress = 0
        self.remote: list[NodeReading] = []
        self._settings = settings
        self._endpoint = endpoint
        self._client = Client(endpoint)
        self._session: aiohttp.ClientSession | None = None
        self._decoding = asyncio.Lock()
        self._fields: Body = {}
        self._is_vllm = self._has_gauges = False

    @property
    def process_ids(self) -> list[int]:
        return []

    async def start(self) -> EngineInfo:
        listing = await self.get("/v1/models")
        if listing.failure:
            raise EngineError(
                f"Cannot reach {self._endpoint}: {listing.failure}."
                " Start the server, or correct the URL."
            )
        if listing.status in (401, 403):
            raise EngineError(
                f"{self._endpoint} refused the request with HTTP {listing.status}. Export its key"
                " as OPENAI_API_KEY, or name another variable in api_key_env."
            )
        models = _models(listing)
        model = self._choose(models, listing.status)
        card = models.get(model, {})
        metrics = await self.get("/metrics")
        self._has_gauges = parse_gauges(metrics.body) is not None
        self._is_vllm = card.get("owned_by") == "vllm" or b"\nvllm:" in b"\n" + metrics.body
        self._fields = {"model": model}
        version = _json(await self.get("/version")).get("version") if self._is_vllm else None
        limit = card.get("max_model_len")
        return EngineInfo(
            kind="openai",
            model=model,
            version=version if isinstance(version, str) else None,
            context_limit=limit if isinstance(limit, int) else None,
        )

    async def get(self, path: str) -> Response:
        return await self._client.fetch(path, None, timeout_s=PROBE_TIMEOUT_S)

    async def complete(self, body: Body) -> Completion:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        request = msgspec.json.encode(body | self._fields | streaming)
        tokens = body.get("max_tokens")
        started = time.monotonic()
        response = await self._client.fetch(
            path_of(body),
            request,
            timeout_s=self._settings.request_timeout,
            max_bytes=2**20 + 2**11 * tokens if isinstance(tokens, int) else MAX_REPLY_BYTES,
            on_data=self._advance,
        )
        if response.status in (0, 200):
            # Streams often end in a burst. Decoding one at a time lets reads be stamped between.
            async with self._decoding:
                await asyncio.sleep(0)
                result = stream.decode(response.pieces, response.stamps, started)
            result.error = response.failure or result.error
        else:
            message = stream.error_message(response.body)
            result = Completion(error=f"HTTP {response.status}: {message}")
        result.latency_s = response.ended - started
        return result

    async def relay(self, path: str, body: Body) -> Reply:
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
                timeout=aiohttp.ClientTimeout(
                    total=self._settings.request_timeout, sock_connect=CONNECT_TIMEOUT_S
                ),
                headers=self._endpoint.headers,
            )
        request = {k: v for k, v in body.items() if k not in ("stream", "stream_options")}
        data = msgspec.json.encode(request | self._fields)
        try:
            url = self._endpoint.url(path)
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                content = bytearray()
                async for piece in response.content.iter_any():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        return error_reply(413, "the response is over the limit of 64 MiB")
        except (aiohttp.ClientError, TimeoutError) as error:
            return error_reply(0, f"no response: {str(error) or 'timed out'}")
        self._advance()
        if response.status == 200 and response.content_type == "text/event-stream":
            result = stream.decode([bytes(content)], [0.0], 0.0)
            model = self._fields["model"]
            return (
                error_reply(500, result.error)
                if result.error
                else completion_reply(path, model, result)
            )
        return Reply(response.status, bytes(content), _delay(response.headers.get("Retry-After")))

    async def gauges(self) -> Gauges | None:
        return parse_gauges((await self.get("/metrics")).body) if self._has_gauges else None

    async def reset_cache(self) -> bool:
        if self._is_vllm:  # Other servers may refuse a field that they don't know.
            self._fields["cache_salt"] = secrets.token_hex(16)
        return self._is_vllm

    async def check(self) -> None:
        """A server that we did not start shows its death in its requests' errors."""

    def log_tail(self) -> str:
        return ""

    async def stop(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    def _advance(self) -> None:
        self.progress += 1

    def _choose(self, models: dict[str, Any], status: int) -> str:
        wanted = self._settings.model
        if wanted is None and len(models) == 1:
            return next(iter(models))
        if wanted is None and not models:
            raise EngineError(
                f"{self._endpoint}/models lists no model (HTTP {status})."
                " Check that the URL is an OpenAI-compatible server's, or pass --gpu-model."
            )
        if wanted is None:
            raise InputError(
                f"{self._endpoint} serves {some(list(models))}. Choose one with --gpu-model."
            )
        # Some servers answer under any name, which would credit the run to the wrong model.
        if models and not {wanted, f"{wanted}:latest"} & models.keys():
            raise InputError(
                f"{self._endpoint} does not serve {wanted}. Set --gpu-model to one of:"
                f" {some(list(models))}."
            )
        return wanted


def _json(response: Response) -> dict[str, Any]:
    try:
        return msgspec.json.decode(response.body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _models(listing: Response) -> dict[str, Any]:
    cards = _json(listing).get("data")
    if listing.status != 200 or not isinstance(cards, list):
        return {}
    return {str(card["id"]): card for card in cards if isinstance(card, dict) and "id" in card}


def _delay(retry_after: str | None) -> float | None:
    """Retry-After is a number of seconds or a date."""
    if retry_after is None:
        return None
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
