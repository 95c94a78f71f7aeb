"""Builds OpenAI responses, for the engines and front ends that have to act as a server."""

import time
import uuid
from typing import Any

import msgspec

from pytest_batchgpu.routes.answer import Choice
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.routes.table import CHAT

_TOKEN_CHARS = 4
_MOST_PIECES = 16


def whole_reply(request: Request, model: str, fields: Body) -> Reply:
    """Add to an engine's own ``fields`` those that a server would."""
    frame: Body = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    if "choices" in fields:
        frame["object"] = "chat.completion" if request.path == CHAT.path else "text_completion"
    return Reply(200, msgspec.json.encode(frame | fields))


def as_json(choice: Choice, index: int, *, chat: bool) -> Body:
    ending = {"index": index, "finish_reason": choice.finish_reason}
    if not chat:
        return ending | {"text": choice.text}
    message: Body = {"role": "assistant", "content": choice.text}
    if choice.thought:
        message["reasoning_content"] = choice.thought
    if choice.tool_calls:
        message["tool_calls"] = [
            {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call}
            for call in choice.tool_calls
        ]
    return ending | {"message": message}


def as_events(body: bytes, *, include_usage: bool) -> list[bytes]:
    """Convert a whole response to server-sent events, for a client that asked for a stream."""
    response = msgspec.json.decode(body)
    if response.get("object") == "response":
        return _response_events(response)
    choices = response.pop("choices", [])
    usage = response.pop("usage", None)
    if response.get("object") == "chat.completion":
        response["object"] = "chat.completion.chunk"
    chunks = []
    for choice in choices:
        if "message" in choice:
            choice["delta"] = choice.pop("message")
            for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                call["index"] = index
        blank: dict[str, object] = {"delta": {}} if "delta" in choice else {"text": ""}
        ending = {"index": choice.get("index", 0), "finish_reason": choice.get("finish_reason")}
        chunks += [response | {"choices": [each]} for each in _in_pieces(choice)]
        chunks.append(response | {"choices": [ending | blank]})
    if include_usage and usage:
        chunks.append(response | {"choices": [], "usage": usage})
    data = [*map(msgspec.json.encode, chunks), b"[DONE]"]
    return [b"data: " + each + b"\n\n" for each in data]


def _in_pieces(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a choice's text over several events. The first has all else, such as the role."""
    delta = choice.get("delta")
    text = choice.get("text") if delta is None else delta.get("content")
    if not (isinstance(text, str) and text):
        return [choice | {"finish_reason": None}]

    def saying(words: str, more: dict[str, Any] | None = None) -> dict[str, Any]:
        said = {"text": words} if delta is None else {"delta": (more or {}) | {"content": words}}
        return {"index": choice.get("index", 0), "finish_reason": None} | said

    return [choice | saying("", delta), *map(saying, _pieces_of(text))]


def _pieces_of(text: str) -> list[str]:
    size = max(_TOKEN_CHARS, len(text) // _MOST_PIECES)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _response_events(response: dict[str, Any]) -> list[bytes]:
    events: list[dict[str, Any]] = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}}
    ]
    for index, item in enumerate(response.get("output") or ()):
        place = {"output_index": index, "item_id": item.get("id")}
        parts = item.get("content") or [] if item.get("type") == "message" else []
        opened = item | {"content": []} if parts else item
        events.append({"type": "response.output_item.added", "item": opened, **place})
        for number, part in enumerate(parts):
            at = place | {"content_index": number}
            events.append(
                {"type": "response.content_part.added", "part": part | {"text": ""}, **at}
            )
            for piece in _pieces_of(part.get("text", "")):
                events.append({"type": "response.output_text.delta", "delta": piece, **at})
        events.append({"type": "response.output_item.done", "item": item, **place})
    events.append({"type": f"response.{response.get('status')}", "response": response})
    return [
        b"event: %s\ndata: %s\n\n"
        % (event["type"].encode(), msgspec.json.encode(event | {"sequence_number": number}))
        for number, event in enumerate(events)
    ]
