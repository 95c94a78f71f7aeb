"""Finds a request's text and its limit on tokens, on any route."""

from collections.abc import Mapping
from typing import Any

TEXT_FIELDS = (
    "query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2", "prompt",
    "input",
)  # fmt: skip
"""Where a request without messages has its text. Padding goes into the last that it has."""
LIMIT_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


def token_limit(body: Mapping[str, Any]) -> int | None:
    for name in LIMIT_FIELDS:
        if limit := body.get(name):
            return limit if isinstance(limit, int) and limit > 0 else None
    return None


def without_text(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's options."""
    return {name: body[name] for name in body if name not in ("messages", *TEXT_FIELDS)}


def question_in(body: Mapping[str, Any]) -> str:
    """Return the text of a request's last user message, or of its prompt."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        return "\n".join(_text_of(body[name]) for name in TEXT_FIELDS if name in body)
    index = last_user_turn(messages)
    return "" if index is None else _text_of(messages[index].get("content"))


def prompt_parts(body: Mapping[str, Any]) -> list[str]:
    """Return all of a request's text: that of each message, or its one prompt."""
    if isinstance(messages := body.get("messages"), list):
        return [_text_of(each.get("content")) for each in messages if isinstance(each, dict)]
    return [*filter(None, [_text_of(body.get("instructions"))]), question_in(body)]


def prompt_text(body: Mapping[str, Any]) -> str:
    return "\n\n".join(prompt_parts(body))


def prompt_length(body: Mapping[str, Any]) -> int:
    """Count the characters in all of a request's text."""
    return sum(map(len, prompt_parts(body)))


def last_user_turn(messages: list[Any]) -> int | None:
    turns = [n for n, m in enumerate(messages) if isinstance(m, dict) and m.get("role") == "user"]
    return turns[-1] if turns else None


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, dict):
        return _text_of(content.get("text") or content.get("content"))
    return ""
