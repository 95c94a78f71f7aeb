"""Puts a finished stream of a chat or a completion together, as one whole reply."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Struct, structs

from pytest_batchgpu.engines.http.events import ErrorEvent, end_of, messages_in
from pytest_batchgpu.engines.http.responses import as_json
from pytest_batchgpu.routes.answer import Choice, ToolCall
from pytest_batchgpu.routes.chat import call_in, text_in
from pytest_batchgpu.routes.exchange import Body, Reply, error_message, excerpt


class _Delta(Struct, gc=False):
    """Each field holds something that the model wrote."""

    content: str | list[Any] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Part(Struct, gc=False):
    """A piece of one choice."""

    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Any = UNSET
    matched_stop: Any = UNSET
    logprobs: Any = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Part] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    object: str | None = None
    model: Any = None
    prompt_token_ids: list[int] | None = None
    sglext: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()
_T = TypeVar("_T")


def assemble(
    pieces: Sequence[bytes], stamps: Sequence[float], started: float, *, chat: bool
) -> Reply:
    """Return the reply that a stream stands for. ``stamps`` says when each piece was read.

    One that broke off has a ``failure``, and whatever had arrived.
    """
    stream = b"".join(pieces)
    messages = messages_in(stream)
    chunks, failure = _chunks(messages)
    parts: dict[int, list[_Part]] = defaultdict(list)
    for chunk in chunks:
        for part in chunk.choices or ():
            parts[part.index or 0].append(part)
    choices = [_choice(index, parts[index], chat=chat) for index in sorted(parts)]
    if not (choices and all(choice["finish_reason"] for choice in choices)):
        failure = failure or "the response ended before any finish reason"
    whole: Body = {
        "object": "chat.completion" if chat else "text_completion",
        "choices": choices,
        # Usage is a total so far, and Azure's first event has an empty model: the last one counts.
        "model": _first(chunk.model for chunk in reversed(chunks)),
        "usage": _first(chunk.usage for chunk in reversed(chunks) if _counts_tokens(chunk)),
    }
    if choices and b'"token_ids"' in stream:
        holders: list[_Chunk | _Part] = [*chunks, *parts[0]]
        whole["prompt_token_ids"] = _first(each.prompt_token_ids for each in holders)
        choices[0]["token_ids"] = [id_ for part in parts[0] for id_ in part.token_ids or ()]
        choices[0]["logprobs"] = [part.logprobs for part in parts[0] if part.logprobs] or None
    if b'"output_ids"' in stream:
        whole["sglext"] = _first(chunk.sglext for chunk in reversed(chunks))
    reply = Reply(0 if failure else 200, msgspec.json.encode(whole), failure=failure)
    first = _first(data for data, c in zip(messages, chunks, strict=False) if _has_a_token(c))
    if isinstance(first, bytes):
        ends = list(itertools.accumulate(map(len, pieces)))
        reply.ttft_s = stamps[bisect.bisect_left(ends, end_of(first, stream))] - started
    return reply


def _chunks(messages: Sequence[bytes | ErrorEvent]) -> tuple[list[_Chunk], str | None]:
    """Decode the messages up to the end or the first failure, and say what that failure was."""
    chunks: list[_Chunk] = []
    for data in messages:
        if isinstance(data, ErrorEvent):
            return chunks, f"the server sent an error: {error_message(data.data)}"
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                break
            return chunks, f"the server sent an unreadable event: {excerpt(data)}"
        if chunk.error or chunk.object == "error":
            return chunks, f"the server sent an error: {error_message(data)}"
        chunks.append(chunk)
    return chunks, None


def _choice(index: int, parts: list[_Part], *, chat: bool) -> Body:
    words: list[str] = []
    thoughts: list[str] = []
    calls: list[dict[str, Any]] = []
    for part in parts:
        delta = part.delta or part.message or _NO_DELTA
        if said := delta.content or part.text:
            words.append(said if isinstance(said, str) else text_in(said))
        if thought := delta.reasoning or delta.reasoning_content:
            thoughts.append(thought)
        if delta.tool_calls or delta.function_call:
            calls += delta.tool_calls or [delta.function_call or {}]
    last = _first(part for part in reversed(parts) if part.finish_reason) or _Part()
    choice = Choice("".join(words), _joined_calls(calls), last.finish_reason, "".join(thoughts))
    stops = {"stop_reason": last.stop_reason, "matched_stop": last.matched_stop}
    named = {name: stop for name, stop in stops.items() if stop is not UNSET}
    return as_json(choice, index, chat=chat) | named


def _joined_calls(pieces: list[dict[str, Any]]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = defaultdict(list)
    for piece in pieces:
        call = call_in(piece)
        index = piece.get("index")
        if not isinstance(index, int):  # Then a name starts the next call.
            index = len(calls) if call.name else max(0, len(calls) - 1)
        calls[index].append(call)
    return [
        ToolCall(max((p.name for p in parts), key=len), "".join(p.arguments for p in parts))
        for parts in calls.values()
    ]


def _first(values: Iterable[_T | None]) -> _T | None:
    """Return the first value that is set."""
    return next(filter(None, values), None)


def _counts_tokens(chunk: _Chunk) -> bool:
    return bool(chunk.usage and chunk.usage.get("completion_tokens"))


def _has_a_token(chunk: _Chunk) -> bool:
    return any(
        part.text or any(structs.astuple(part.delta or part.message or _NO_DELTA))
        for part in chunk.choices or ()
    )
