"""Orders requests so that a prefix cache serves them, and joins those that are identical."""

import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.workload.keys import is_deterministic

_DEPTHS = tuple(2**power for power in range(8, 16))
"""The lengths, in characters, of the prefixes that are compared. A shorter one saves too little."""
_LEVELS = len(_DEPTHS) + 1

Positions = NDArray[np.intp]


class Order:
    """Keeps hashes of each request and of its prefixes, and none of its text.

    Requests that share a prefix go together, where the first of them stood. The rest keep their
    order, so that a batch with nothing shared runs as it was written.
    """

    def __init__(self) -> None:
        self.hashes = array("Q")
        self._is_deterministic = bytearray()
        self._long = array("Q")
        """The positions of the requests that have ``_prefixes``."""
        self._prefixes = array("I")

    def add(self, request_hash: int, path: str, body: Body, prompt: str) -> None:
        if len(prompt) >= _DEPTHS[0]:
            self._long.append(len(self.hashes))
            self._prefixes.extend(_prefixes_of(prompt, str(body.get("model"))))
        self.hashes.append(request_hash)
        self._is_deterministic.append(is_deterministic(path, body))

    def firsts(self, positions: Positions) -> Positions:
        """For each of some requests, return the place among them of its first copy."""
        first = _first_alike(np.frombuffer(self.hashes, np.uint64)[positions])
        may_share = np.frombuffer(self._is_deterministic, bool)[positions]
        return np.where(may_share, first, np.arange(len(positions)))

    def distinct(self, positions: Positions) -> Positions:
        """Leave out the copies."""
        return np.compress(self.firsts(positions) == np.arange(len(positions)), positions)

    def with_copies(self, positions: Sequence[int]) -> list[int]:
        hashes = np.frombuffer(self.hashes, np.uint64)
        are_copies = np.isin(hashes, hashes[list(positions)])
        copies = np.flatnonzero(are_copies & np.frombuffer(self._is_deterministic, bool))
        return sorted({*positions, *copies.tolist()})

    def groups(self, positions: Positions) -> Iterator[list[int]]:
        """Yield the positions in the order in which to send them, with the copies together."""
        firsts = self.firsts(positions)
        order = np.lexsort([firsts, self._ranks(positions, firsts)])
        ordered = positions[order]
        ends = np.flatnonzero(np.diff(firsts[order], append=-1)) + 1
        start = 0
        for end in map(int, ends):
            yield ordered[start:end].tolist()
            start = end

    def _ranks(self, positions: Positions, firsts: Positions) -> Positions:
        """Return a number to sort each request by. Those that share a prefix get close ones."""
        long = np.frombuffer(self._long, np.int64)
        _, places, rows = np.intersect1d(positions, long, assume_unique=True, return_indices=True)
        if not len(places):
            return firsts
        prefixes = np.frombuffer(self._prefixes, np.uint32).reshape(-1, _LEVELS)
        together = _first_alike(prefixes[rows, 0])
        ranks = firsts.copy()
        ranks[places] = places[together]
        for level in range(1, _LEVELS):
            hashes = prefixes[rows, level]
            first = _first_alike(together << 32 | hashes)
            count = np.bincount(first)[first]
            # A prefix that nothing shares must not part a request from its neighbours.
            shared = np.where((count > 1) & (hashes != 0), first + 1, 0)
            together = np.unique(together << 32 | shared, return_inverse=True)[1]
        ranks <<= 32
        ranks[places] |= together
        return ranks


def _prefixes_of(prompt: str, model: str) -> Iterator[int]:
    """Hash the prompt up to each depth, and then without its last line: often the question."""
    text = prompt.encode(errors="replace")
    crc = zlib.crc32(model.encode(errors="replace"))
    start = 0
    for depth in _DEPTHS:
        crc = zlib.crc32(text[start:depth], crc) if len(text) >= depth else 0
        start = depth
        yield crc
    yield zlib.crc32(text.rstrip().rpartition(b"\n")[0])


def _first_alike(values: NDArray[np.integer[Any]]) -> Positions:
    """For each value, return the place of the first that equals it.

    np.unique would hold twice the memory, which shows on a million rows.
    """
    order = np.argsort(values, kind="stable")
    return order[np.searchsorted(values, values, sorter=order)]
