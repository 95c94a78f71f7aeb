"""Reads a journal beside the input, and finds which saved rows still hold."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import MAX_LINE
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.night.input import BatchInput
from pytest_batchgpu.night.results import ROW_START, SavedResult, Totals, decode_result
from pytest_batchgpu.night.upgrade import OlderRows
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.reader import decode_saved
from pytest_batchgpu.workload.keys import ResultId
from pytest_batchgpu.workload.order import Positions

TODO, DONE, FAILED = range(3)
_REJECTION = re.compile(r"batchgpu\d_(?:[0-9a-f]{8}_)?rejected_\d+")


class Origin(NamedTuple):
    """Where a saved answer is from. Either may be unknown."""

    asked: str | None
    """The model that the job asked."""
    named: str | None
    """The model that the reply named."""


class Changes(Struct):
    """How the input differs from the saved rows."""

    new: int = 0
    changed: int = 0
    gone: int = 0
    kept: int = 0

    def __str__(self) -> str:
        return f"{self.new:,} new, {self.changed:,} changed, {self.gone:,} gone, {self.kept:,} kept"


class Progress:
    """The state of each request, and where its saved row is. Reading changes no file.

    A saved row is *kept* if its key is that of a request. Otherwise it has *changed* if the input
    still has its id, and is *gone* if not.
    """

    def __init__(self, path: Path, batch: BatchInput) -> None:
        self.path = path
        self.batch = batch
        self.states = bytearray(len(batch))
        self.offsets = array("Q", [0]) * len(batch)
        self.lengths = array("I", [0]) * len(batch)
        self.saved_at = array("q", [0]) * len(batch)
        self.cut_off = bytearray(len(batch))
        self.servers: list[str | None] = [None]
        self.server_of = array("H", [0]) * len(batch)
        """An index into ``servers``."""
        self.totals = Totals(failed=len(batch.rejected))
        self.origins: Counter[Origin] = Counter()
        self.changes = Changes()
        self.torn = 0
        self.has_another_recipe = False
        """Some rows were made with other settings."""
        self.lowered_limit: tuple[int, int] | None = None
        """A saved row's limit on tokens, and the lower one that its request has now."""
        self.rejections: list[tuple[int, bytes]] = []
        """The lines for bad rows of the input, with their offsets."""
        self.older = OlderRows(batch)
        self._recipe = batch.source.recipe.hash
        if path.exists():
            self._read()
        self.changes.kept = len(batch) - self.states.count(TODO)
        self.changes.new = len(batch) - self.changes.kept - self.changes.changed

    @property
    def left(self) -> int:
        return self.batch.row_count - self.totals.done - self.totals.failed

    @property
    def is_new(self) -> bool:
        return self.left == len(self.states)

    def positions_in(self, state: int) -> Positions:
        return np.flatnonzero(np.frombuffer(self.states, np.uint8) == state)

    def keep(self, position: int, row: SavedResult, answer: Answer, id_: ResultId) -> None:
        self.states[position] = FAILED if row.error else DONE
        self.saved_at[position] = id_.saved_at
        self.cut_off[position] = answer.is_cut_off
        if row.server:
            if row.server not in self.servers:
                self.servers.append(row.server)
            self.server_of[position] = self.servers.index(row.server)
        self._count(row, answer, 1)

    def forget(self, position: int, row: SavedResult) -> None:
        self.states[position] = TODO
        self.server_of[position] = 0
        self.cut_off[position] = False
        self._count(row, _answer_in(row, self.id_of(position, row)), -1)

    def id_of(self, position: int, row: SavedResult) -> ResultId:
        """Return a row's id, as this version would have written it."""
        batch = self.batch
        return ResultId.parse(row.id) or ResultId(
            self._recipe,
            batch.keys[position],
            batch.token_limits[position],
            self.saved_at[position],
        )

    def _count(self, row: SavedResult, answer: Answer, times: int) -> None:
        self.totals.add(row.status, answer, failed=bool(row.error), times=times)
        if not row.error:
            origin = Origin(row.model or None, answer.model)
            self.origins[origin] += times
            if not self.origins[origin]:
                del self.origins[origin]

    def _read(self) -> None:
        damaged: list[bytes] = []
        changed: set[int] = set()
        offset = lines = 0
        for lines, line in enumerate(self._lines(), 1):
            row = self._parse(line, lines)
            if row is None:
                damaged.append(line[:64] + line[-1:])
            elif id_ := ResultId.parse(row.id):
                self._take(row, id_, offset, len(line), changed)
            elif _REJECTION.fullmatch(row.id):
                self.rejections.append((offset, line))
                if (mended := self.batch.position_of(row.custom_id)) is not None:
                    changed.add(mended)
            elif not self.older.has(row):
                raise self._not_ours(lines)
            elif (position := self.older.position_of(row)) is not None:
                self.saved_at[position] = lines
                self._take(row, self.id_of(position, row), offset, len(line), changed)
            offset += len(line)
        if len(damaged) == lines and not all(map(_could_be_ours, damaged)):
            raise self._not_ours(1)
        self.torn += len(damaged)
        self.changes.changed = sum(self.states[position] == TODO for position in changed)

    def _take(
        self, row: SavedResult, id_: ResultId, offset: int, length: int, changed: set[int]
    ) -> None:
        self.has_another_recipe |= id_.recipe != self._recipe
        position = self.batch.position_of(row.custom_id, id_.key)
        if position is None:
            self.changes.gone += 1
        elif self.batch.keys[position] != id_.key or id_.recipe != self._recipe:
            changed.add(position)
        elif self.states[position] != TODO:
            self.torn += 1
        elif _is_lower(limit := self.batch.token_limits[position], id_.token_limit):
            self.lowered_limit = id_.token_limit, limit
            changed.add(position)
        else:
            self.offsets[position] = offset
            self.lengths[position] = length
            self.keep(position, row, _answer_in(row, id_), id_)

    def _parse(self, line: bytes, number: int) -> SavedResult | None:
        """Return the line's result, or None if a crash tore it. Another program's line raises."""
        try:
            row = decode_result(line.decode())  # Its reply is not parsed, so check its bytes.
        except (ValueError, RecursionError):
            if _is_json(line):
                raise self._not_ours(number) from None
            return None
        return row if line.endswith(b"\n") or not line.startswith(ROW_START) else None

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
                if len(line) > MAX_LINE:
                    raise self._not_ours(number)
                yield line

    def _not_ours(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line}: batchgpu run did not write this, so the file is left as it"
            " is. Pass a new --output."
        )


def _is_lower(limit: int, saved: int) -> bool:
    """Compare two limits on tokens, of which 0 means none."""
    return limit > 0 and (saved == 0 or limit < saved)


def _answer_in(row: SavedResult, id_: ResultId) -> Answer:
    return decode_saved(Request("", {"max_tokens": id_.token_limit}), row.reply)


def _could_be_ours(damaged: bytes) -> bool:
    text = damaged.strip(b"\0\r\n ")
    cut_short = text.startswith(b"{") and not damaged.endswith(b"\n")
    return cut_short or text.startswith(ROW_START) or ROW_START.startswith(text)


def _is_json(line: bytes) -> bool:
    try:
        parse_json(line.decode("utf-8-sig"))
    except ValueError:
        return False
    return True
