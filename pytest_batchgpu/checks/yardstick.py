"""Judges one answer at a time beside another answer to the same request, as a night does."""

from collections.abc import Callable, Mapping, Sequence

from pytest_batchgpu.analysis.flaws import is_a_refusal
from pytest_batchgpu.checks.compare import flag_for
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.routes.sketch import sketch_in
from pytest_batchgpu.stats import wilson

Extractor = Callable[[str], str | None]
"""Takes from an answer the part that has to stay the same."""

_STEADY = 0.95
PAIRS_TO_KNOW_THAT = 20
_LEAST_HEALTHY_RATE = 0.02
_AGREEING = 0.75


class Yardstick:
    """Flags an answer by the measures of ``compare``, and by what a healthy engine keeps steady."""

    def __init__(
        self,
        controls: Sequence[TextPair],
        healthy: Sequence[TextPair],
        extractors: Mapping[str, Extractor],
    ) -> None:
        """``controls`` show what answers are like. ``healthy`` are pairs from a healthy engine."""
        self._spoiled = flag_for(controls, [])
        self._spoiled_or_relabelled = flag_for(controls, healthy)
        self._extractors = {
            name: read for name, read in extractors.items() if _keeps(read, healthy)
        }

    def spoiled(self, pair: TextPair) -> str | None:
        """Say what is wrong with the later answer, if no harmless noise does that."""
        if is_a_refusal(pair.after, pair.prompt) and not is_a_refusal(pair.before, pair.prompt):
            return "a refusal"
        return self._spoiled(pair)

    def changed(self, pair: TextPair) -> str | None:
        """The same, for what a near tie can do too."""
        if pair.before == pair.after:
            return None
        if fault := self._spoiled_or_relabelled(pair):
            return fault
        for name, read in self._extractors.items():
            if not sketch_in(pair.before) and read(pair.before) != read(pair.after):
                return f"changed in {name}"
        return None

    def fault(self, pair: TextPair) -> str | None:
        return self.spoiled(pair) or self.changed(pair)

    def is_cleared(self, pairs: Sequence[TextPair]) -> bool:
        """Whether the last of some pairs clears the answer that they all have as ``after``.

        An answer that is itself spoiled clears nothing: a faulty engine wrote that one too.
        """
        last = pairs[-1]
        if self.fault(last):
            return False
        beside_the_first = pairs[0]._replace(after=last.before)
        return last.before == last.after or not self.spoiled(beside_the_first)

    def fault_beside(self, pairs: Sequence[TextPair]) -> str | None:
        """Judge an answer that none cleared. A change counts only if the others mostly agree."""
        if spoiled := self.spoiled(pairs[0]):
            return spoiled
        for pair in pairs[:2]:
            agree = sum(not self.changed(pair._replace(after=other.before)) for other in pairs)
            if agree >= _AGREEING * len(pairs):
                return self.changed(pair)
        return None


def healthy_rate(flagged: int, pairs: int) -> float:
    """Return the most that a healthy engine is flagged, by the pairs of its own answers."""
    return max(_LEAST_HEALTHY_RATE, wilson(flagged, pairs, 0.9)[1])


def _keeps(read: Extractor, healthy: Sequence[TextPair]) -> bool:
    kept = sum(read(pair.before) == read(pair.after) for pair in healthy)
    return len(healthy) >= PAIRS_TO_KNOW_THAT and kept >= _STEADY * len(healthy)
