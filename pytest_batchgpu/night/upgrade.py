"""Reads the progress that versions before 0.3 saved. The journal is then rewritten once.

Their rows have the ``id`` ``<tag>_<digest>_<position>``. The tag is ``batchgpu1`` for Batch lines
that were sent as they are, and otherwise ``batchgpu2``. The digest is that of all the requests, as
far as the input went when the row was written.
"""

import contextlib
import functools
import hashlib
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from pytest_batchgpu.night.input import BatchInput
from pytest_batchgpu.night.results import SavedResult
from pytest_batchgpu.routes.reader import read

_ID = re.compile(r"batchgpu[12]_([0-9a-f]{16})_(\d+)")
_SECOND_LOOKS = 4


class OlderRows:
    """Finds the requests of such rows. That needs the input that they were made from."""

    def __init__(self, batch: BatchInput) -> None:
        self._batch = batch
        self._lengths: dict[str, int] = {}
        self.count = 0
        self.unmatched = 0
        """Rows of an input that has changed since. Nothing tells which of them still hold."""
        self.non_answers = 0
        """Rows that were saved as done, and hold no answer. They are done again."""

    def has(self, row: SavedResult) -> bool:
        return bool(_ID.fullmatch(row.id))

    def position_of(self, row: SavedResult) -> int | None:
        _, digest, number = row.id.split("_")
        position = int(number)
        self.count += 1
        if digest not in self._lengths:
            self._lengths[digest] = self._length_at(int(digest, 16))
        if position >= self._lengths[digest]:
            self.unmatched += 1
            return None
        if not (row.error or row.model) and read(self._batch[position].request, row.reply).fault:
            self.non_answers += 1
            return None
        return position

    def _length_at(self, digest: int) -> int:
        with contextlib.suppress(ValueError):
            return self._digests.index(digest) + 1
        return 0

    @functools.cached_property
    def _digests(self) -> Sequence[int]:
        """Of the first request, of the first two, and so on."""
        whole = hashlib.sha256()
        digests = array("Q")
        for entry in self._batch:
            fields = entry.position, entry.id, entry.path, entry.body
            whole.update(msgspec.json.encode(fields, order="sorted"))
            digests.append(int.from_bytes(whole.digest()[:8]))
        return digests


class _Canary(Struct):
    after: int | None
    """The position of the latest saved answer when it was sent."""
    suspects: int = 0
    """The rows that were saved during so many canaries, up to this one, are suspect."""


def doubted_after(log: Path) -> list[int | None]:
    """Return the positions since which OUTPUT.canaries has rows in doubt. None is the start."""
    canaries = []
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with contextlib.suppress(ValueError):  # A crash tore it.
            canaries.append(msgspec.json.decode(line, type=_Canary))
    latest = list(enumerate(canaries, 1))[-_SECOND_LOOKS:]
    starts = [max(0, count - each.suspects) for count, each in latest if each.suspects]
    return [each.after for each in canaries[min(starts) :]] if starts else []
