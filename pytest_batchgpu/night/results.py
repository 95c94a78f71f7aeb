"""The lines of a job's journal, each a result in OpenAI Batch format, and their totals."""

from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply

ROW_START = b'{"id":"batchgpu'
_BAD_GATEWAY = 502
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
    server: str | UnsetType = UNSET
    """The one that answered, if the job had several."""

    @property
    def status(self) -> int:
        """The status that the server gave, or 0 if it gave none."""
        match self.error:
            case {"code": str(code)} if code.removeprefix("http_").isdecimal():
                return int(code.removeprefix("http_"))
        return self.response.status_code

    @property
    def reply(self) -> Reply:
        return Reply(self.status, bytes(self.response.body))


decode_result = msgspec.json.Decoder(SavedResult).decode
_encode = msgspec.json.Encoder().encode


def result_of(
    name: str, id_: str, reply: Reply, fault: str | None, model: str, server: str | None
) -> SavedResult:
    try:
        body = msgspec.Raw(msgspec.json.format(reply.body, indent=-1))
        reply.body.decode()
    except (ValueError, RecursionError):
        body = _NO_BODY
    # Programs that read this format go by the status alone.
    status = _BAD_GATEWAY if fault is not None and reply.status < 400 else reply.status
    response = SavedResponse(status_code=status, request_id=name, body=body)
    error = None if fault is None else {"code": f"http_{reply.status}", "message": fault}
    return SavedResult(name, id_, response, error, model, server or UNSET)


def rejection(name: str, id_: str | None, reason: str) -> SavedResult:
    response = SavedResponse(status_code=400, request_id=name, body=_NO_BODY)
    return SavedResult(name, id_, response, {"code": "invalid_row", "message": reason})


def line_of(result: SavedResult) -> bytes:
    return _encode(result) + b"\n"


class Totals(Struct, kw_only=True):
    done: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cut_off: int = 0
    """Replies that reached their limit of tokens, whether they still count as answers or not."""
    invalid: int = 0
    """Failed records whose reply came, and was no answer."""

    def add(self, status: int, answer: Answer, *, failed: bool, times: int = 1) -> None:
        """With -1 ``times``, take a row away."""
        if failed:
            self.failed += times
        else:
            self.done += times
        if failed and status == 200:
            self.invalid += times
        self.prompt_tokens += times * (answer.prompt_tokens or 0)
        self.output_tokens += times * (answer.output_tokens or 0)
        if answer.is_cut_off:
            self.cut_off += times
