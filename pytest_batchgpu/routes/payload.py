"""The JSON of a whole reply, on any route.

What only one route reads stays undecoded until then, so that totals can be taken quickly. A field
that servers fill in their own ways is typed ``Any``, and never makes a reply unreadable.
"""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct


class Message(Struct, gc=False):
    content: Any = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    audio: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class PayloadChoice(Struct, gc=False):
    message: Message | None = None
    text: Any = None
    finish_reason: str | None = None
    stop_reason: Any = UNSET
    """vLLM says here what stopped the answer. It is null for the model's end token."""
    matched_stop: Any = UNSET
    """The same, from SGLang."""
    logprobs: Raw = Raw()
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Payload(Struct, gc=False):
    error: Any = None
    kind: Any = msgspec.field(name="object", default=None)
    model: Any = None
    usage: Any = None
    # Chats and completions
    choices: list[PayloadChoice] | None = None
    prompt_token_ids: list[int] | None = None
    sglext: Any = None
    """SGLang has a chat's token ids here."""
    # /v1/responses
    output: Raw = Raw()
    status: Any = None
    incomplete_details: Any = None
    # Embeddings, scores and rankings
    data: Raw = Raw()
    results: Raw = Raw()
    scores: Raw = Raw()

    def count(self, *names: str) -> int | None:
        """Return the first count of tokens with one of these names. Zero means "not counted"."""
        if isinstance(self.usage, dict):
            for name in names:
                if isinstance(tokens := self.usage.get(name), int | float):
                    return int(tokens) or None
        return None


_decode = msgspec.json.Decoder(Payload).decode


def decode_payload(body: bytes) -> Payload:
    if body.startswith(b"[{"):  # SGLang's ranking is a bare list.
        body = b'{"results":%s}' % body
    return _decode(body)


def items_in(field: Raw) -> list[dict[str, Any]]:
    """Decode a list of objects. Raises ValueError for anything else but null."""
    return (_decode_items(field) if len(field) else None) or []


_decode_items = msgspec.json.Decoder(list[dict[str, Any]] | None).decode
