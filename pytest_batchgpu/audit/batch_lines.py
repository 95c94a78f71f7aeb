"""Unwraps the commonest output, a chat's line in OpenAI Batch format, without parsing its reply.

That is several times faster than the general rules, to which it leaves every other line.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from pytest_batchgpu.files.row import Row


class _Response(Struct, gc=False):
    status_code: Literal[200]
    body: msgspec.Raw


class _Line(Struct, gc=False, forbid_unknown_fields=True):
    custom_id: str
    response: _Response
    id: str | None = None
    error: None = None
    model: str | None = None
    server: str | None = None


class _Chat(Struct, gc=False):
    choices: msgspec.Raw


_decode = msgspec.json.Decoder(_Line).decode
_require_a_chat = msgspec.json.Decoder(_Chat).decode


class ChatLine(Row, frozen=True):
    """Its fields are only ``id`` and ``custom_id``, and ``reply`` as bytes."""


def chat_line(where: str, line: str) -> ChatLine | None:
    try:
        found = _decode(line)
        _require_a_chat(found.response.body)
    except (ValueError, RecursionError):
        return None
    id_ = found.custom_id.strip()
    fields = {"id": found.id, "custom_id": id_, "reply": bytes(found.response.body)}
    return ChatLine(where, fields) if id_ else None
