"""A job's input, read once to check all of it and again to serve it. Only its ids are held."""

import contextlib
import functools
import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.night.sources import Source
from pytest_batchgpu.routes.exchange import Body, Request
from pytest_batchgpu.routes.requests import token_limit
from pytest_batchgpu.workload.bad_rows import BadRow, BadRows, repeated

_MOST_MODELS = 10_000
_canonical = msgspec.json.Encoder(order="sorted").encode


class Entry(NamedTuple):
    """One of a job's requests. Journals hold a hash of these fields, so they must not change."""

    position: int
    """Among the requests. A row of which none can be made has no position."""
    id: str
    path: str
    body: Body

    @property
    def request(self) -> Request:
        return Request(self.path, self.body)


class Rejected(NamedTuple):
    """A row of which no request can be made. It is in the output with this error."""

    id: str | None
    reason: str


Visit = Callable[[Row, Entry | None], None]
"""Sees each row and its request before the job starts, and may refuse the job."""


class BatchInput:
    """The requests of a job, numbered in the order of their rows.

    The first reading finds the bad rows, and takes a digest of all the requests, which ties saved
    progress to this input. Each later reading checks every request against the first.
    """

    def __init__(self, source: Source, *visitors: Visit) -> None:
        self.source = source
        self.positions: dict[str, int] = {}
        self.rejected: dict[int, Rejected] = {}
        """By the row's number, from 0."""
        self.bad_rows = BadRows()
        self.models: set[str] = set()
        self.token_limits = array("Q")
        """Of each request, or 0 if it has none."""
        self._hashes = array("q")
        """Of each request, by which a later reading knows it. They hold only in this process."""
        self._digest = hashlib.sha256()
        for number, item in enumerate(source):
            if not isinstance(item, BadRow) and item.id in self.positions:
                item = repeated(item.row, item.id, f"request {self.positions[item.id] + 1}")
            if isinstance(item, BadRow):
                self.rejected[number] = Rejected(item.id, item.reason)
                self.bad_rows.add(item)
                entry = None
            else:
                entry = Entry(len(self.positions), item.id, item.path, item.body)
                self._add(entry)
            for visit in visitors:
                visit(item.row, entry)
        self.bad_rows.refuse_if_most(len(self))
        if not self.positions:
            raise InputError(f"{source.name} is empty. Give it at least one request.")
        self.digest = self._digest.hexdigest()[:16]
        """A hash of the parsed requests, so that line endings and encodings do not change it."""

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Entry]:
        return (each for _, each in self.with_rows() if isinstance(each, Entry))

    @property
    def row_count(self) -> int:
        return len(self) + len(self.rejected)

    def with_rows(self) -> Iterator[tuple[Row, Entry | Rejected]]:
        """Rows that were appended since the first reading are left for the next start."""
        position = 0
        number = -1
        for number, item in enumerate(itertools.islice(self.source, self.row_count)):
            if number in self.rejected:
                yield item.row, self.rejected[number]
                continue
            entry = None if isinstance(item, BadRow) else Entry(position, *item[1:])
            if entry is None or hash(_canonical(entry)) != self._hashes[position]:
                where = item.row.where
                raise InputError(f"{where}: the input changed while the job ran. Restore it.")
            yield item.row, entry
            position += 1
        if number + 1 < self.row_count:
            raise InputError(f"{self.source.name} got shorter while the job ran. Restore it.")

    def length_at(self, digest: str) -> int:
        """Return how many of the first requests have this digest, or 0 if it is another input's."""
        if digest == self.digest:
            return len(self)
        with contextlib.suppress(ValueError):
            return self._earlier_digests.index(int(digest, 16)) + 1
        return 0

    def _add(self, entry: Entry) -> None:
        self.positions[entry.id] = entry.position
        model = entry.body.get("model")
        if isinstance(model, str) and len(self.models) < _MOST_MODELS:
            self.models.add(model)
        self.token_limits.append((token_limit(entry.body) or 0) % 2**64)
        encoded = _canonical(entry)
        self._digest.update(encoded)
        self._hashes.append(hash(encoded))

    @functools.cached_property
    def _earlier_digests(self) -> Sequence[int]:
        """Of the first request, of the first two, and so on. Only an input that grew needs them."""
        whole = hashlib.sha256()
        digests = array("Q")
        for entry in self:
            whole.update(_canonical(entry))
            digests.append(int.from_bytes(whole.digest()[:8]))
        return digests
