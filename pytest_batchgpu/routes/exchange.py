"""What is sent to an engine, and what comes back."""

from typing import Any

import msgspec
from msgspec import Struct

from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.text import one_line

Body = dict[str, Any]
"""An OpenAI request. It is a chat if it has ``messages``, and otherwise a plain completion,
unless it names another route in ``url``."""

_TRANSIENT_STATUSES = {0, 404, 408, 409, 425, 429}


class Request(Struct, gc=False):
    path: str
    body: Body
    timed: bool = False
    """Its latency is evidence. So it is streamed, and is sent once, on a connection of its own."""


class Reply(Struct, gc=False):
    """A whole response. The events of a stream are put together as if it had not been streamed."""

    status: int
    """As in HTTP. It is 0 if no whole response came."""
    body: bytes
    retry_after_s: float | None = None
    failure: str | None = None
    """What went wrong, if no server said so in a response."""
    latency_s: float = 0.0
    ttft_s: float | None = None
    replica: int | None = None
    path: str | None = None
    """The route whose format it has, if that is not the request's."""

    @property
    def retryable(self) -> bool:
        """Whether its status leaves hope that the same request can succeed."""
        return self.status == 200 or self.status in _TRANSIENT_STATUSES or self.status >= 500


def error_reply(status: int, message: str) -> Reply:
    """Return an error as a server would give it."""
    error = {"message": message, "type": "batchgpu_error", "code": status}
    return Reply(status, msgspec.json.encode({"error": error}))


def failure_reply(status: int, message: str) -> Reply:
    """Return the reply for a request that failed without a word from any server."""
    reply = error_reply(status, message)
    reply.failure = message
    return reply


def error_message(body: bytes) -> str:
    """Return the message in any of the shapes that servers give an error."""
    try:
        found = decode(body, object)
    except ValueError:
        return excerpt(body)
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return one_line(found, 400) if isinstance(found, str) else excerpt(body)


def excerpt(data: bytes) -> str:
    return one_line(data[:4000].decode(errors="replace"))


def objects_in(value: object) -> list[Body]:
    """Return the objects in what should be a list of them."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
