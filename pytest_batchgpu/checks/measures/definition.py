"""What a row of the table of measures holds, and the terms on which it judges."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.sketch import sketch_in

Flag = Callable[[TextPair], str | None]
"""Says what is wrong with one answer, or returns None."""

_TRIAL_SWAPS = 50


@dataclass(frozen=True, kw_only=True)
class Terms:
    when: str
    """What changed between the two sets, as in "since the baseline"."""
    alpha: float
    """The level of each measure's test."""
    same_model: bool = True
    """If not, the new answers may have another style."""
    allowed: float = 0
    """A share of the answers that may be worse."""
    labels_are_steady: bool = False
    """Only a near tie can change a label, as in greedy decoding."""
    min_agreement: float | None = None
    exact: bool = False
    """``min_agreement`` holds for the measured share, and not only for its confidence interval."""
    needs_labels: bool = False
    """With ``min_agreement``, answers that have no labels fail."""


def is_text(pair: TextPair) -> bool:
    """Whether its control is text, and not the sketch of numbers such as an embedding."""
    return sketch_in(pair.before) is None


@dataclass(frozen=True, kw_only=True)
class Measure:
    reads: Callable[[TextPair], bool] = is_text
    """Whether it applies to a record. The other two functions get only such records."""
    judge: Callable[[Sequence[TextPair], Terms], Iterable[Verdict]]
    """Judges a set of answers beside their controls."""
    flag_for: Callable[[Sequence[TextPair], Sequence[TextPair]], Flag]
    """Prepares to judge one answer at a time, as a night does with its canaries.

    It gets every control paired with itself, and then pairs from a healthy engine.
    """


def share_of_swaps_seen(pairs: Sequence[TextPair], flag: Flag) -> float:
    """Give some records their neighbour's answer, and return the share that is flagged."""
    places = range(min(_TRIAL_SWAPS, len(pairs)))
    swapped = (pairs[place]._replace(after=pairs[place - 1].after) for place in places)
    return sum(flag(pair) is not None for pair in swapped) / len(places)
