"""Accuracy for each field of JSON answers and for each class of labels, and the floors on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Part
from pytest_batchgpu.checks.shares import ShareLimit, share_in_stretches, share_within
from pytest_batchgpu.checks.verdicts import failed, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.text import abbreviate, one_line

Kind = Literal["field", "class"]
_MOST_CLASSES = 200
_RECORDS_A_CLASS = 5


class Subset(NamedTuple):
    """A field, or a class, with the outcomes whose gold answers have it."""

    kind: Kind
    name: str
    outcomes: list[Outcome]

    def is_right(self, outcome: Outcome) -> bool | None:
        """None if the outcome's gold answer lacks this field or class."""
        return _MARKS[self.kind](outcome).get(self.name)

    @property
    def correct(self) -> int:
        return sum(bool(self.is_right(outcome)) for outcome in self.outcomes)

    @property
    def accuracy(self) -> float:
        return self.correct / len(self.outcomes)


_MARKS: dict[Kind, Callable[[Outcome], Mapping[str, bool]]] = {
    "field": lambda o: o.fields or {},
    "class": lambda o: {} if o.expected is None else {o.expected: bool(o.correct)},
}


def subsets_of(step: Step, kind: Kind) -> list[Subset]:
    """Return the step's fields or classes, the least accurate first."""
    found = defaultdict(list)
    for outcome in step.outcomes:
        for name in _MARKS[kind](outcome):
            found[name].append(outcome)
    subsets = [Subset(kind, name, outcomes) for name, outcomes in found.items()]
    return sorted(subsets, key=lambda subset: (subset.accuracy, subset.name))


def worth_showing(stage: StageEvidence, step: Step) -> list[Subset]:
    """Return any fields, and the classes if they have a floor or the task looks like labelling."""
    fields = subsets_of(step, "field")
    classes = subsets_of(step, "class")
    few = 1 < len(classes) <= min(_MOST_CLASSES, step.scored / _RECORDS_A_CLASS)
    labels = few and not fields and stage.run.settings.dataset != "practice"
    return fields + classes if labels or _floors(stage, "class") is not None else fields


def floors_met(stage: StageEvidence, step: Step) -> Iterator[Part]:
    """Measure each subset that is under its floor. A subset is judged like a small step."""
    for kind in _MARKS:
        if (floors := _floors(stage, kind)) is None:
            continue
        setting = f"gates.min_{kind}_accuracy"
        subsets = subsets_of(step, kind)
        if step.kind is MAIN:
            yield from _absent(stage, kind, floors, [subset.name for subset in subsets])
        for subset in subsets:
            if (floor := floors.get(subset.name) if isinstance(floors, dict) else floors) is None:
                continue
            what = f"Accuracy in the {kind} {one_line(subset.name, 60)}"
            rule = ShareLimit(
                what, subset.is_right, floor, f"{setting} = {units.share(floor)}", is_floor=True
            )
            own = structs.replace(
                step, outcomes=subset.outcomes, ids=[o.id for o in subset.outcomes]
            )
            found = share_within(stage, own, rule, subset.correct, len(subset.outcomes))
            if found.is_near_limit or not rule.meets(subset.accuracy):
                yield found
            yield from share_in_stretches(step, rule)


def _floors(stage: StageEvidence, kind: Kind) -> float | dict[str, float] | None:
    return stage.limits.min_field_accuracy if kind == "field" else stage.limits.min_class_accuracy


def _absent(
    stage: StageEvidence, kind: Kind, floors: float | dict[str, float], names: list[str]
) -> Iterator[Verdict]:
    setting = f"gates.min_{kind}_accuracy"
    if not names:
        yield failed(f'{setting} needs scorer = "json", and gold answers that are JSON objects.')
    elif isinstance(floors, dict) and (absent := sorted(floors.keys() - names)):
        problem = f"{setting} names {abbreviate(absent)}, which no gold answer of this stage has."
        advice = f"Use one of {abbreviate(sorted(names), 12)}, or give the stage more records."
        # A later stage may have a record of a rare class.
        yield failed(f"{problem} {advice}") if stage.is_last else skipped(problem)
