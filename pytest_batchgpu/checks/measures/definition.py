"""What a row of the table of measures holds, and the terms on which it judges."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.routes.sketch import sketch_in

Flag = Callable[[TextPair], str | None]
"""Says what is wrong with one answer, or returns None."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    when: str
    """What changed between the two sets, as in "since the baseline"."""
    same_model: bool = True
    """If not, the new answers may have another style, and ``max_bad_records`` does not apply."""
    allowed: float = 0
    """A share of the answers that may be worse."""
    labels_are_steady: bool = False
    """Only a near tie can change a label, as in greedy decoding."""
    noise: Callable[[], Sequence[TextPair]] = list
    """Returns pairs of answers that differ only by the engine's own noise."""
    min_agreement: float | None = None
    exact: bool = False
    """``min_agreement`` holds for the measured share, and not only for its confidence interval."""
    needs_labels: bool = False
    """With ``min_agreement``, answers that have no labels fail."""

    def of_bad_records(self, found: Finding) -> Finding:
        """Apply the terms to a count of answers that are swapped, corrupt or looping."""
        if self.allowed:
            is_over = found.harm.mean > self.allowed
            return replace(found, tolerance=self.allowed, is_limit=True, is_past_limit=is_over)
        return replace(found, margin=BAD_RECORDS, wants="pairs") if self.same_model else found


def is_text(pair: TextPair) -> bool:
    """Whether its control is text, and not the sketch of numbers such as an embedding."""
    return sketch_in(pair.before) is None


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One way in which an answer can be worse than its control.

    Against a baseline a pair's texts may be cut short, and between two probes it has no prompt.
    """

    reads: Callable[[TextPair], bool] = is_text
    """Whether it applies to a record. The other two functions get only such records."""
    judge: Callable[[Sequence[TextPair], Terms], Iterable[Part]]
    """Measures a set of answers beside their controls. A stage skips it if no text changed."""
    flag_for: Callable[[Sequence[TextPair], Sequence[TextPair]], Flag]
    """Prepares to judge one answer at a time, as a night does.

    It gets every control paired with itself, and then pairs from a healthy engine. It is also
    called without the second, and should then flag only what harmless noise never does.
    """
