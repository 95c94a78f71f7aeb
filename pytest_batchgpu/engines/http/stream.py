"""Decodes a finished response to a chat or a completion, streamed or not, into a Completion."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from pytest_batchgpu.engines.http.events import ErrorEvent, end_of, messages_in
from pytest_batchgpu.engines.protocol import Completion, Tokens
from pytest_batchgpu.routes.answers import failed_finish
from pytest_batchgpu.routes.chat import call_in, text_in
from pytest_batchgpu.routes.reading import Choice, ToolCall
from pytest_batchgpu.text import one_line


class _Delta(Struct, gc=False):
    """Each field holds something that the model wrote."""

    content: str | list[Any] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    model: Any = None
    prompt_token_ids: list[int] | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()
_T = TypeVar("_T")


def decode(pieces: Sequence[bytes], stamps: Sequence[float], started: float) -> Completion:
    """Decode a 200 response. ``stamps`` says when each piece was read."""
    body = b"".join(pieces)
    streamed = body.lstrip()[:1] != b"{"
    messages = messages_in(body) if streamed else [body]
    chunks, error = _chunks(messages)
    parts: dict[int, list[_Choice]] = defaultdict(list)
    for chunk in chunks:
        for part in chunk.choices or ():
            parts[part.index or 0].append(part)
    choices = [_joined(parts[index]) for index in sorted(parts)] or [Choice()]
    result = Completion(text=choices[0].text, finish_reason=choices[0].finish_reason)
    result.choices = choices
    result.error = error or _first(map(_bad_ending, choices))
    # Usage is a total so far, and Azure's first event has an empty model: the last of each counts.
    last_first = chunks[::-1]
    if usage := _first(c.usage for c in last_first if c.usage and c.usage.completion_tokens):
        result.prompt_tokens, result.output_tokens = usage.prompt_tokens, usage.completion_tokens
    if isinstance(model := _first(c.model for c in last_first), str):
        result.model = one_line(model)
    result.tokens = _tokens(chunks, parts[0], result.output_tokens)
    first = _first(data for data, c in zip(messages, chunks, strict=False) if _has_a_token(c))
    if streamed and isinstance(first, bytes):
        ends = list(itertools.accumulate(map(len, pieces)))
        result.ttft_s = stamps[bisect.bisect_left(ends, end_of(first, body))] - started
    return result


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
            return chunks, f"the server sent an unreadable event: {_show(data)}"
        if chunk.error or chunk.object == "error":
            return chunks, f"the server sent an error: {error_message(data)}"
        chunks.append(chunk)
    return chunks, None


def _joined(parts: list[_Choice]) -> Choice:
    words: list[str] = []
    calls: list[dict[str, Any]] = []
    for part in parts:
        delta = part.delta or part.message or _NO_DELTA
        if said := delta.content or part.text:
            words.append(said if isinstance(said, str) else text_in(said))
        if delta.tool_calls or delta.function_call:
            calls += delta.tool_calls or [delta.function_call or {}]
    finish_reason = _first(part.finish_reason for part in reversed(parts))
    return Choice("".join(words), _joined_calls(calls), finish_reason)


def _joined_calls(pieces: list[dict[str, Any]]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = defaultdict(list)
    for piece in pieces:
        call, index = call_in(piece), piece.get("index")
        if not isinstance(index, int):  # Then a name starts the next call.
            index = len(calls) if call.name else max(0, len(calls) - 1)
        calls[index].append(call)
    return [
        ToolCall(max((p.name for p in parts), key=len), "".join(p.arguments for p in parts))
        for parts in calls.values()
    ]


def _tokens(
    chunks: list[_Chunk], first_choice: list[_Choice], written: int | None
) -> Tokens | None:
    holders: Iterable[_Chunk | _Choice] = itertools.chain(chunks, first_choice)
    prompt = _first(each.prompt_token_ids for each in holders if each.prompt_token_ids)
    output = [id_ for part in first_choice for id_ in part.token_ids or ()] if prompt else []
    is_whole = len(output) == written  # A hidden thought leaves a gap.
    return Tokens(prompt, output) if prompt and is_whole else None


def _first(values: Iterable[_T | None]) -> _T | None:
    """Return the first value that is set."""
    return next(filter(None, values), None)


def _has_a_token(chunk: _Chunk) -> bool:
    return any(
        part.text or any(structs.astuple(part.delta or part.message or _NO_DELTA))
        for part in chunk.choices or ()
    )


def _bad_ending(choice: Choice) -> str | None:
    if choice.finish_reason is None:
        return "the response ended before any finish reason"
    return failed_finish(choice.finish_reason)


def decode_whole(body: bytes) -> Completion:
    """Decode a 200 response that was not timed."""
    return decode([body], [0.0], 0.0)


def error_message(body: bytes) -> str:
    """The message in any of the shapes that servers give an error."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return _show(body)
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return one_line(found, 400) if isinstance(found, str) else _show(body)


def _show(data: bytes) -> str:
    return one_line(data[:1000].decode(errors="replace"))
