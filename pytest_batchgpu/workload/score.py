"""What every scorer gives, and what it is."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from pytest_batchgpu.workload.record import Record


class Score(NamedTuple):
    answer: str | None
    """What the output says, or None if no answer can be read in it."""
    correct: bool | None
    """None when the record has no gold answer."""


class Scorer(NamedTuple):
    version: str
    score: Callable[[str, Record], Score]
    gold: Callable[[str], str | None] = str.strip
    """The form of a gold answer that is compared, or None if this scorer cannot use it."""
    fields: Callable[[Score, Record], dict[str, bool] | None] = lambda _score, _record: None
    """Which fields of the gold answer an answer has right, if the gold answer has fields."""
    reads_gold: bool = True


def fingerprint(text: str) -> str:
    """Return a short hash, for a scorer's version."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
