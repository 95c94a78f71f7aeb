"""Looks for a bad spell in a soak, which the figures of the whole soak would average away.

A stretch is a run of records that were sent one after another. The shortest is one batch, and the
longest is one lap, so no stretch holds a record twice. Sizes double in between, and stretches of
one size overlap by half.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.evidence.steps import Outcome, Step

T = TypeVar("T")
_LEAST_RECORDS = 20


def in_stretches(
    step: Step,
    value: Callable[[Outcome], T | None],
    find: Callable[[list[T], str], Finding | None],
) -> Iterator[Finding]:
    """Yield the finding of a soak's worst stretch. A long soak raises no more false alarms.

    ``find`` gets the ``value`` of those outcomes that have one, and words for when they ran.
    """
    if not (step.kind.repeats_records and step.outcomes):
        return
    # In the order of finishing, the longest answers would gather at the end.
    place = {id_: number for number, id_ in enumerate(step.ids)}
    outcomes = sorted(step.outcomes, key=lambda outcome: place.get(outcome.id, 0))
    values = list(map(value, outcomes))
    spans = list(_spans(len(outcomes), max(step.batch_size, _LEAST_RECORDS), len(step.latest)))

    def finding(span: slice, when: str = "") -> Finding | None:
        known = [each for each in values[span] if each is not None]
        return find(known, when) if known else None

    chances = [(f.chance(), span) for span in spans if (f := finding(span))]
    if not chances:
        return
    _, worst = min(chances, key=itemgetter(0))
    first = outcomes[worst][0]
    began = units.duration(first.started_s - step.started_s)
    lasted = units.duration(max(each.ended_s for each in outcomes[worst]) - first.started_s)
    if found := finding(worst, f"for {lasted}, from {began} into it"):
        yield replace(found, looks=found.looks * len(spans), is_quiet=True, is_claimed=False)


def _spans(count: int, shortest: int, longest: int) -> Iterator[slice]:
    sizes = {min(shortest << doublings, longest) for doublings in range(longest.bit_length())}
    for size in sorted(sizes):
        for start in [*range(0, count - size, max(1, size // 2)), count - size]:
            yield slice(start, start + size)
