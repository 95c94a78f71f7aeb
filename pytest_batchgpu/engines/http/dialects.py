"""Where each kind of server departs from OpenAI's API. docs/engines.md has their table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.routes.exchange import Body, Request, objects_in
from pytest_batchgpu.routes.requests import prompt_parts
from pytest_batchgpu.routes.table import CHAT

Ask = Callable[[str, Body | None], Awaitable[Body]]
"""Sends a GET, or a POST of a body, and returns the JSON object that came back, if any."""
_TEMPLATE_TOKENS = 100
"""The most that a chat template adds to a message. Its text takes at most a token a byte."""


@dataclass
class Dialect:
    """A server of which nothing more is known. It may refuse any field beyond OpenAI's."""

    ask: Ask
    maker: ClassVar[str] = ""
    """What its models are ``owned_by``, and what its metrics' names start with."""

    async def describe(self, info: EngineInfo, cards: dict[str, Body]) -> None:
        """Fill in what the server tells of itself. ``cards`` are from its list of models."""
        info.version = _text((await self.ask("/version", None)).get("version"))
        info.context_limit = _number(cards.get(info.model, {}).get("max_model_len"))

    def past_the_cache(self, nonce: str) -> Body:
        """Return the fields that keep a request from reusing the prompts of earlier steps."""
        return {}

    def spell(self, path: str, body: Body) -> Body:
        """Return a request as this server wants it. ``body`` may be changed."""
        return body

    async def objection(self, request: Request, model: str) -> str | None:
        """Say why the server should refuse a request that it would answer."""
        return None

    async def render(self, chat: Body) -> str | None:
        return None


class Vllm(Dialect):
    maker = "vllm"

    async def describe(self, info: EngineInfo, cards: dict[str, Body]) -> None:
        await super().describe(info, cards)
        # Its replies use the first name of the weights, whichever was asked.
        if root := cards.get(info.model, {}).get("root"):
            info.aliases = [name for name, card in cards.items() if card.get("root") == root]

    def past_the_cache(self, nonce: str) -> Body:
        return {"cache_salt": nonce}

    async def render(self, chat: Body) -> str | None:
        tokens = (await self.ask("/tokenize", chat)).get("tokens")
        text = await self.ask("/detokenize", {"tokens": tokens, "model": chat["model"]})
        return _text(text.get("prompt"))


class Sglang(Dialect):
    maker = "sglang"

    async def describe(self, info: EngineInfo, cards: dict[str, Body]) -> None:
        await super().describe(info, cards)
        info.version = _text((await self.ask("/server_info", None)).get("version"))

    def past_the_cache(self, nonce: str) -> Body:
        return {"cache_salt": nonce}

    def spell(self, path: str, body: Body) -> Body:
        # It reports log probabilities after the temperature, so a rescoring would not match them.
        if body.get("return_token_ids") and body.pop("return_tokens_as_token_ids", None):
            body.pop("logprobs", None)
            body.pop("top_logprobs", None)
        if path == CHAT.path and body.pop("return_token_ids", None):  # A stream refuses that.
            body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        return body


class LlamaCpp(Dialect):
    maker = "llamacpp"

    async def describe(self, info: EngineInfo, cards: dict[str, Body]) -> None:
        properties = await self.ask("/props", None)
        info.version = _text(properties.get("build_info"))
        info.slots = _number(properties.get("total_slots"))
        match cards.get(info.model):
            case {"meta": {"n_ctx": int(tokens)}}:
                info.context_limit = tokens

    def past_the_cache(self, nonce: str) -> Body:
        return {"cache_prompt": False}

    async def render(self, chat: Body) -> str | None:
        return _text((await self.ask("/apply-template", chat)).get("prompt"))


@dataclass
class Ollama(Dialect):
    context_limit: int | None = None

    async def describe(self, info: EngineInfo, cards: dict[str, Body]) -> None:
        info.version = _text((await self.ask("/api/version", None)).get("version"))
        await self.ask("/api/generate", {"model": info.model})  # With no prompt, it only loads.
        for loaded in objects_in((await self.ask("/api/ps", None)).get("models")):
            if loaded.get("name") in (info.model, f"{info.model}:latest"):
                info.context_limit = self.context_limit = _number(loaded.get("context_length"))

    def spell(self, path: str, body: Body) -> Body:
        if limit := body.pop("max_completion_tokens", None):  # It ignores that name.
            body["max_tokens"] = limit
        return body

    async def objection(self, request: Request, model: str) -> str | None:
        """It cuts a chat to fit, and only its own API can be told to refuse instead.

        A stage tests for cuts by itself, and a second request would add to its load.
        """
        if request.timed or request.path != CHAT.path or not self.context_limit:
            return None
        texts = prompt_parts(request.body)
        if sum(len(text.encode()) + _TEMPLATE_TOKENS for text in texts) < self.context_limit:
            return None
        turns = zip(objects_in(request.body.get("messages")), texts, strict=False)
        messages = [{"role": turn.get("role"), "content": text} for turn, text in turns]
        uncut = {"truncate": False, "shift": False, "stream": False, "options": {"num_predict": 1}}
        reply = await self.ask("/api/chat", {"model": model, "messages": messages, **uncut})
        if "context length" not in str(reply.get("error")):
            return None
        return (
            f"the prompt does not fit the context of {self.context_limit:,} tokens, and Ollama"
            " would cut it without saying so. Raise num_ctx, or shorten the prompt"
        )


async def dialect_of(ask: Ask, card: Body, metrics: bytes) -> Dialect:
    """Recognise a server by its model's card and its page of metrics."""
    for kind in (Vllm, Sglang, LlamaCpp):
        if card.get("owned_by") == kind.maker or f"\n{kind.maker}:".encode() in b"\n" + metrics:
            return kind(ask)
    if (await ask("/api/version", None)).keys() == {"version"}:
        return Ollama(ask)
    return Dialect(ask)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _number(value: Any) -> int | None:
    return value if isinstance(value, int) else None
