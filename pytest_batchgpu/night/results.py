"""The lines of a job's journal, each a result in OpenAI Batch format, and their totals."""

from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply

ROW_START = b'{"id":"batchgpu'
_NO_BODY = msgspec.Raw(b"null")


class SavedResponse(Struct, gc=False, kw_only=True):
    status_code: int
    request_id: str = ""
    body: msgspec.Raw


class SavedResult(Struct, gc=False):
    id: str
    custom_id: str | None
    response: SavedResponse
    error: Any
    model: str | UnsetType = UNSET
    """The model that the job asked. Versions before 0.3 did not save it."""

    @property
    def reply(self) -> Reply:
        return Reply(self.response.status_code, bytes(self.response.body))


decode_result = msgspec.json.Decoder(SavedResult).decode
_encode = msgspec.json.Encoder().encode


def result_line(name: str, id_: str, reply: Reply, fault: str | None, model: str) -> bytes:
    try:
        body = msgspec.Raw(msgspec.json.format(reply.body, indent=-1))
        reply.body.decode()
    except (ValueError, RecursionError):
        body = _NO_BODY
    response = SavedResponse(status_code=reply.status, request_id=name, body=body)
    error = None if fault is None else {"code": f"http_{reply.status}", "message": fault}
    return _encode(SavedResult(name, id_, response, error, model)) + b"\n"


def rejection_line(name: str, id_: str | None, reason: str) -> bytes:
    response = SavedResponse(status_code=400, request_id=name, body=_NO_BODY)
    error = {"code": "invalid_row", "message": reason}
    return _encode(SavedResult(name, id_, response, error)) + b"\n"


class Totals(Struct, kw_only=True):
    done: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cut_off: int = 0
    """Replies that reached their limit of tokens, whether they still count as answers or not."""
    invalid: int = 0
    """Failed records whose reply came, and was no answer."""

    def add(self, status: int, answer: Answer, *, failed: bool) -> None:
        self.done += not failed
        self.failed += failed
        self.invalid += failed and status == 200
        self.prompt_tokens += answer.prompt_tokens or 0
        self.output_tokens += answer.output_tokens or 0
        self.cut_off += answer.is_cut_off
