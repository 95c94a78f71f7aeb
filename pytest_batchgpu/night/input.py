"""A job's input: read once to check all of it and make its requests, and again for the output."""

import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.files.spool import Spool
from pytest_batchgpu.night.sources import Sendable, Source
from pytest_batchgpu.routes.exchange import Body, Request
from pytest_batchgpu.routes.requests import prompt_text, token_limit
from pytest_batchgpu.workload.bad_rows import BadRow, BadRows, repeated
from pytest_batchgpu.workload.keys import key_of
from pytest_batchgpu.workload.order import Order
from pytest_batchgpu.workload.record import Record

_MOST_MODELS = 10_000


class Entry(NamedTuple):
    """One of a job's requests."""

    position: int
    """Among the requests. A row of which none can be made has no position."""
    id: str
    path: str
    body: Body
    record: Record | None = None
    """It is kept only for a scorer."""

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

    They wait on disk, so that they can be taken in any order. Memory holds a few numbers for each:
    above all its *key*, a hash of the record and its request, under which its answer is saved.
    """

    def __init__(
        self,
        source: Source,
        *visitors: Visit,
        folder: Path | None = None,
        keeps_records: bool = False,
    ) -> None:
        self.source = source
        self.keys = array("Q")
        self.token_limits = array("Q")
        """Of each request, or 0 if it has none."""
        self.order = Order()
        self.rejected: dict[int, Rejected] = {}
        """By the row's number, from 0."""
        self.bad_rows = BadRows()
        self.models: set[str] = set()
        self._positions: dict[str | int, int] = {}
        """By id, or by key if the rows have no ids."""
        self._repeats: Counter[int] = Counter()
        self._requests: Spool[tuple[Any, ...]] = Spool(folder)
        self._keeps_records = keeps_records
        for number, item in enumerate(source):
            if not isinstance(item, BadRow) and item.id in self._positions:
                item = repeated(item.row, item.id, f"request {self._positions[item.id] + 1}")
            if isinstance(item, BadRow):
                self.rejected[number] = Rejected(item.id, item.reason)
                self.bad_rows.add(item)
                entry = None
            else:
                entry = self._add(item)
            for visit in visitors:
                visit(item.row, entry)
        self.bad_rows.refuse_if_most(len(self))
        if not self.keys:
            raise InputError(f"{source.name} is empty. Give it at least one request.")

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Entry:
        return Entry(*self._requests[position])

    def __iter__(self) -> Iterator[Entry]:
        return itertools.starmap(Entry, self._requests)

    @property
    def row_count(self) -> int:
        return len(self) + len(self.rejected)

    def position_of(self, id_: str | None, key: int = -1) -> int | None:
        """Find a saved row's record. One with an id may have another request by now."""
        return self._positions.get((id_ or "") if self.source.has_ids else key)

    def with_rows(self) -> Iterator[tuple[Row, Entry | Rejected]]:
        """Rows that were appended since the first reading are left for the next start."""
        position = 0
        number = -1
        for number, item in enumerate(itertools.islice(self.source, self.row_count)):
            if number in self.rejected:
                yield item.row, self.rejected[number]
                continue
            if isinstance(item, BadRow) or not self._is_at(position, item):
                where = item.row.where
                raise InputError(f"{where}: the input changed while the job ran. Run it again.")
            yield item.row, Entry(position, item.id, item.path, item.body)
            position += 1
        if number + 1 < self.row_count:
            raise InputError(f"{self.source.name} got shorter while the job ran. Run it again.")

    def close(self) -> None:
        self._requests.close()

    def _add(self, item: Sendable) -> Entry:
        position = len(self.keys)
        key = key_of(item.id if self.source.has_ids else 0, item.hash)
        if key in self._positions:
            self._repeats[item.hash] += 1
            key = key_of(self._repeats[item.hash], item.hash)
        self._positions[item.id if self.source.has_ids else key] = position
        self.keys.append(key)
        self.token_limits.append(min(token_limit(item.body) or 0, 2**63))
        self.order.add(item.hash, item.path, item.body, prompt_text(item.body))
        model = item.body.get("model")
        if isinstance(model, str) and len(self.models) < _MOST_MODELS:
            self.models.add(model)
        fields = (
            position,
            item.id,
            item.path,
            item.body,
            item.record if self._keeps_records else None,
        )
        self._requests.append(fields)
        return Entry(*fields)

    def _is_at(self, position: int, item: Sendable) -> bool:
        has_its_id = not self.source.has_ids or self._positions.get(item.id) == position
        return has_its_id and item.hash == self.order.hashes[position]
