"""Judges *canaries*, which are rehearsed records that are sent again during the night.

``Controls`` flags an answer by the measures of the fidelity gate. A healthy engine earns a few
flags too, so ``worst_stretch`` asks whether the latest ones are too many.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_batchgpu.checks.compare import flag_for
from pytest_batchgpu.checks.measures.definition import share_of_swaps_seen
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.stats import at_least, wilson

_LEAST_HEALTHY_RATE = 0.02
_RATE_WITHOUT_PAIRS = {True: 0.1, False: 0.25}
"""For greedy answers and for sampled ones, when the rehearsal answered no record twice."""
_MISSED_ONSET = 0.001


class Controls:
    def __init__(
        self, rehearsed: Answers, again: Answers, *, greedy: bool, invalid_rate: float = 0
    ) -> None:
        """``again`` holds a second answer from the rehearsal, for those records that have one.

        At most ``invalid_rate`` of a healthy engine's replies are no answer, which is flagged too.
        """
        controls = rehearsed.beside(rehearsed)
        healthy = again.beside(rehearsed)
        self._controls = {pair.id: pair for pair in controls}
        self._flag = flag_for(controls, healthy or (controls if greedy else []))
        rate = _RATE_WITHOUT_PAIRS[greedy]
        if healthy:
            flagged = sum(self._flag(pair) is not None for pair in healthy)
            _, rate = wilson(flagged, len(healthy), 0.9)
        self.healthy_rate = min(1, max(_LEAST_HEALTHY_RATE, rate) + invalid_rate)
        """At most this share of a healthy engine's answers is flagged."""

    def fault(self, id_: str, answer: str) -> str | None:
        return self._flag(self._controls[id_]._replace(after=answer))

    def share_of_swaps_seen(self) -> float:
        return share_of_swaps_seen(list(self._controls.values()), self._flag)


class Stretch(NamedTuple):
    """Some of the latest canaries."""

    p: float
    """The chance that a healthy engine earns so many flags."""
    flagged: int
    size: int


def window_sizes(records: int) -> list[int]:
    """No window holds a record twice, because one that is flagged once may well be so again."""
    return sorted({records, *(2**power for power in range(records.bit_length()))})


def worst_stretch(flags: Sequence[bool], healthy_rate: float, records: int) -> Stretch:
    """Test the last 1, 2, 4 and more canaries, which go round this many ``records``."""
    windows = (flags[-size:] for size in window_sizes(records))
    return min(Stretch(at_least(sum(w), len(w), healthy_rate), sum(w), len(w)) for w in windows)


def since_the_onset(flags: Sequence[bool], stretch: Stretch) -> int:
    """Count the latest canaries, back to a run of clean ones too long for the fault to hide in."""
    found = clean = 0
    for count, flagged in enumerate(reversed(flags), 1):
        found = found + flagged
        clean = 0 if flagged else clean + 1
        least_rate = wilson(found, count - clean, 0.99)[0] if found else 0
        if count > stretch.size and (1 - min(0.5, least_rate)) ** clean < _MISSED_ONSET:
            return count
    return len(flags)
