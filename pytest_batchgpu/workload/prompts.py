"""Turns records into OpenAI request bodies."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from pytest_batchgpu.routes.exchange import objects_in
from pytest_batchgpu.routes.requests import (
    LIMIT_FIELDS,
    TEXT_FIELDS,
    last_user_turn,
    question_in,
    token_limit,
    without_text,
)
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.answer_schema import under_schema
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.template import Template, columns_named, with_columns

DEFAULT_MAX_TOKENS = 512
GSM8K_TEMPLATE = (
    '{question}\n\nWork through it step by step, then end with "#### " and the final number.'
)
MATH_TEMPLATE = "{question}\n\nWork through it step by step, and put the final answer in \\boxed{}."
OPTIONS_TEMPLATE = "{question}\n\n{lettered_options}"
CHOICE_TEMPLATE = OPTIONS_TEMPLATE + "\n\nAnswer with only the letter of the right option."
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(frozen=True)
class Prompter:
    template: Template = field(default_factory=Template)
    system: str | None = None
    examples: Sequence[Record] = ()
    chat: bool = True
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    schema: Any = None
    """The JSON Schema that answers are asked to fit."""
    keeps_model: bool = False
    """A record's request goes to the model that it names."""
    fills_in_requests: bool = True
    """A ready-made request also gets the default temperature and limit, if it has none."""

    def body(self, record: Record, padding: str = "") -> dict[str, Any]:
        """The request for ``record``, with any ``padding`` in front of its question.

        A record that brings its own request keeps it, except for what the settings name.
        """
        padding = f"{padding}\n\n" if padding else ""
        if record.body is None:
            system = self.system and with_columns(self.system, record)
            body = self._conversation(system, padding + self.template.render(record))
        else:
            ours = {"stream", "stream_options", *([] if self.keeps_model else ["model"])}
            body = {name: value for name, value in record.body.items() if name not in ours}
            body = _padded(body, padding) if padding else body
        if route_of(body).limit_field is None:
            return with_fields(body, self.sampling)
        defaults = self.fills_in_requests or not record.roles.is_batch
        if self.max_tokens or (defaults and body.keys().isdisjoint(LIMIT_FIELDS)):
            body = with_fields(body, {"max_tokens": self.max_tokens or DEFAULT_MAX_TOKENS})
        body = with_fields({"temperature": 0, **body} if defaults else body, self.sampling)
        return body if self.schema is None else under_schema(body, self.schema)

    def defaults_for(self, record: Record) -> list[str]:
        """List what the record's request gets that neither it nor the settings asked for."""
        own = {**(record.body or {}), **self.sampling}
        sent = self.options_for(record)
        has_limit = self.max_tokens or not own.keys().isdisjoint(LIMIT_FIELDS)
        added = []
        if "temperature" in sent and "temperature" not in own:
            added.append("temperature 0")
        if token_limit(sent) and not has_limit:
            added.append(f"max_tokens {DEFAULT_MAX_TOKENS}")
        return added

    def options_for(self, record: Record) -> dict[str, Any]:
        """Return the record's request without its text, even if that cannot be filled in."""
        body = replace(self, template=Template()).body(record)
        return without_text(body)

    def columns(self, record: Record) -> list[str]:
        """List the columns that go into a record's prompt."""
        if record.body:
            return list(record.roles.prompt)
        in_the_system = columns_named(self.system or "", record)
        return list(dict.fromkeys([*in_the_system, *self.template.columns_for(record)]))

    def describe(self, record: Record) -> list[str]:
        """Return a note on which of a dataset's columns are sent, if the record has columns."""
        roles = record.roles
        if roles.is_batch or not roles.prompt:
            return []
        sent = self.columns(record)
        note = f"The prompt is made of the column{'s' if sent[1:] else ''} {abbreviate(sent, 12)}."
        known = {name.lower() for name in (*sent, roles.id, roles.answer) if name}
        if rest := [name for name in roles.columns if name and name.lower() not in known]:
            note += f" Not sent: {abbreviate(rest, 12)}."
        if record.body is None and roles.has_turns and isinstance(record.row.get(*sent), list):
            note += " Only the first turn is sent, as the later ones follow the model's replies."
        return [note]

    def _conversation(self, system: str | None, question: str) -> dict[str, Any]:
        worked = [
            (self.template.render(example), _CALCULATOR_NOTE.sub("", example.answer or ""))
            for example in self.examples
        ]
        if not self.chat:
            parts = [f"Question: {asked}\nAnswer: {answer}" for asked, answer in worked]
            parts = [*filter(None, [system]), *parts, f"Question: {question}\nAnswer:"]
            return {"prompt": "\n\n".join(parts), "stop": ["\nQuestion:"]}
        turns = [("system", system)] if system else []
        for asked, answer in worked:
            turns += [("user", asked), ("assistant", answer)]
        turns.append(("user", question))
        return {"messages": [{"role": role, "content": text} for role, text in turns]}


def with_fields(body: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Add fields to a request, and leave it with one limit on its answer's tokens.

    If either names that limit max_completion_tokens, the result does. Reasoning models refuse
    max_tokens. Another route has its own name for it, or writes no tokens and has none.
    """
    merged = {**body, **fields}
    if not (route := route_of(merged)).streams:
        limit = token_limit(fields) or token_limit(body)
        merged = {name: value for name, value in merged.items() if name not in LIMIT_FIELDS}
        if route.limit_field and limit:
            merged[route.limit_field] = max(limit, route.least_limit)
    if "max_completion_tokens" in merged and (limit := token_limit(fields)):
        merged.pop("max_tokens", None)
        merged["max_completion_tokens"] = limit
    return merged


def identity_of(body: Mapping[str, Any]) -> str:
    """Return its question, and a hash of any images, in which alone two requests may differ."""
    turns = objects_in(body.get("messages") or body.get("input"))
    parts = [part for turn in turns for part in objects_in(turn.get("content"))]
    if not (media := [part for part in parts if "text" not in part]):
        return question_in(body)
    hashed = hashlib.sha256(msgspec.json.encode(media, order="sorted")).hexdigest()[:16]
    return f"{question_in(body)}[media {hashed}]"


def _padded(body: dict[str, Any], padding: str) -> dict[str, Any]:
    name = next(name for name in ("messages", *reversed(TEXT_FIELDS)) if name in body)
    part_type = "text" if route_of(body).streams else "input_text"

    def pad(value: Any) -> Any:
        match value:
            case str():
                return padding + value
            case [{"role": _}, *_]:
                index = last_user_turn(value) or 0
                return [*value[:index], pad(value[index]), *value[index + 1 :]]
            case [{"type": _}, *_]:
                return [{"type": part_type, "text": padding}, *value]
            case [first, *rest]:
                return [pad(first), *rest]
            case {"content": content}:
                return value | {"content": pad(content)}
        return value

    return body | {name: pad(body[name])}
