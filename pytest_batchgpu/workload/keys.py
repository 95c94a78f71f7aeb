"""The hashes that tie a saved answer to its record and its request. Journals hold them."""

import hashlib
import re
from typing import NamedTuple

import msgspec

from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import LIMIT_FIELDS
from pytest_batchgpu.routes.table import route_at

TAG = "batchgpu3"
_RESULT_ID = re.compile(rf"{TAG}_([0-9a-f]{{8}})_([0-9a-f]{{16}})_(\d{{1,19}})_(\d{{1,18}})")
_canonical = msgspec.json.Encoder(order="sorted").encode


class ResultId(NamedTuple):
    """The ``id`` of a line in a journal."""

    recipe: str
    """The hash of the settings that made the request."""
    key: int
    token_limit: int
    """The request's, or 0 if it had none."""
    saved_at: int
    """In microseconds since 1970."""

    @classmethod
    def parse(cls, text: str) -> "ResultId | None":
        found = _RESULT_ID.fullmatch(text)
        return cls(found[1], int(found[2], 16), int(found[3]), int(found[4])) if found else None

    def __str__(self) -> str:
        return f"{TAG}_{self.recipe}_{self.key:016x}_{self.token_limit}_{self.saved_at}"


def hash_of(value: object) -> int:
    """Return 64 bits, whatever the order of an object's fields."""
    return int.from_bytes(hashlib.blake2b(_canonical(value), digest_size=8).digest())


def hash_of_a_line(line: Row) -> int:
    """Hash a Batch line's own request, so that an audit can do the same without the settings."""
    return hash_of([line.get("url") or None, line.nested("body")])


def hash_of_a_request(path: str, body: Body) -> int:
    """Hash a request that the settings built. Its limit on tokens may be raised later."""
    return hash_of([path, {name: body[name] for name in body if name not in LIMIT_FIELDS}])


def key_of(record: str | int, request_hash: int) -> int:
    """``record`` is a row's id, or without one, how many earlier rows have the same request."""
    return hash_of([record, request_hash])


def is_deterministic(path: str, body: Body) -> bool:
    """Whether one answer can stand for every copy of the request."""
    route = route_at(path)
    return route is not None and (route.limit_field is None or body.get("temperature") == 0)
