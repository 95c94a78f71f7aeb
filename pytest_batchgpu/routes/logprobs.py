"""The log probabilities that an engine reports for each token of a text, in either API's form."""

import zlib
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from pytest_batchgpu.routes.answer import Place
from pytest_batchgpu.routes.exchange import Body

_LISTED = 5
_WITH_THE_IDS = ["prompt_token_ids", "token_ids", "sglext"]
_AS_AN_ID = "token_id:"
_MASKED = -1000.0
"""vLLM lists a token that a grammar forbids at -9999."""


class _Entry(Struct, gc=False):
    token: str
    logprob: float
    top_logprobs: list["_Entry"] | None = None


class Logprobs(Struct, gc=False):
    """A chat has ``content``, and a plain completion the other three."""

    content: list[_Entry] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None

    def rows(self) -> Iterator[tuple[float | None, dict[str, float]]]:
        """Yield each token's own log probability, and those of the likeliest at its place."""
        for entry in self.content or ():
            rising = sorted(entry.top_logprobs or (), key=lambda each: each.logprob)
            yield entry.logprob, {each.token: each.logprob for each in rising}
        for own, listed in zip(self.token_logprobs, self.top_logprobs or (), strict=False):
            yield own, listed or {}


_decode = msgspec.json.Decoder(Logprobs | list[Logprobs | None] | None).decode


def asking_for_logprobs(body: Body) -> Body:
    form = (
        {"logprobs": True, "top_logprobs": _LISTED} if "messages" in body else {"logprobs": _LISTED}
    )
    return body | form | {"return_tokens_as_token_ids": True}


def without_tokens(reply: bytes, request: Body) -> bytes:
    """Take out of a reply the ids and log probabilities that its request had not asked for."""
    whole = msgspec.json.decode(reply)
    unasked = [] if request.get("return_token_ids") else _WITH_THE_IDS
    for part in (whole, *whole["choices"]):
        for name in unasked:
            part.pop(name, None)
        if part.get("logprobs") and not asks_for_logprobs(request):
            part["logprobs"] = None
    return msgspec.json.encode(whole)


def asks_for_logprobs(body: Body) -> bool:
    """In a plain completion, ``"logprobs": 0`` asks for them too."""
    return body.get("logprobs") is not None and body["logprobs"] is not False


def places_in(field: msgspec.Raw) -> list[Place]:
    """Read a choice's ``logprobs``, or the list of those that its stream had."""
    try:
        found = _decode(field) if len(field) else None
    except ValueError:
        return []
    pieces = filter(None, found if isinstance(found, list) else [found])
    rows = (row for piece in pieces for row in piece.rows())
    return [place_of(own, listed) for own, listed in rows if own is not None and listed]


def place_of(own: float, listed: dict[str, float]) -> Place:
    allowed = {_key_of(token): value for token, value in listed.items() if value > _MASKED}
    return Place(max(own, _MASKED), allowed)


def _key_of(token: str) -> int:
    number = token.removeprefix(_AS_AN_ID)
    if number != token and number.isdecimal():
        return int(number)
    return -1 - zlib.crc32(token.encode(errors="replace"))
