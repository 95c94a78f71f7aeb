"""Compares what two sets of answers say. Callers choose only the two sets and the terms.

The ``fidelity`` gate, baselines, ``batchgpu compare`` and ``batchgpu tune`` call ``compare``.
A night's checks come one at a time, so they use ``flag_for``.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms
from pytest_batchgpu.checks.measures.distance import DISTANCE
from pytest_batchgpu.checks.measures.labels import LABELS
from pytest_batchgpu.checks.measures.spoiled import SPOILED
from pytest_batchgpu.evidence.answers import Answers, TextPair
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.settings.schema import Limits

MEASURES: Sequence[Measure] = (SPOILED, LABELS, DISTANCE)
_IF_MEANT = "If that change is meant, raise gates.max_spoiled for one run."


def compare(control: Answers, new: Answers, terms: Terms) -> Iterator[Part]:
    """Apply every measure to the records that both sets have."""
    pairs = new.beside(control)
    if control.hide_thoughts or new.hide_thoughts:  # A reworded thought can change a label.
        terms = replace(terms, labels_are_steady=False)
    for measure in MEASURES:
        if readable := list(filter(measure.reads, pairs)):
            yield from measure.judge(readable, terms)


def compare_versions(
    control: Answers,
    new: Answers,
    limits: Limits,
    *,
    labels_are_steady: bool,
    when: str = "since the baseline",
    noise: Callable[[], Sequence[TextPair]] = list,
    exact: bool = True,
) -> Iterator[Part]:
    """Compare the answers of two runs, whose models or engines may differ."""
    terms = Terms(
        when=when,
        same_model=False,
        allowed=limits.max_spoiled or 0,
        labels_are_steady=labels_are_steady,
        noise=noise,
        min_agreement=limits.min_agreement,
        exact=exact,
        needs_labels=True,
    )
    for part in compare(control, new, terms):
        if isinstance(part, Finding) and not part.is_limit:
            yield replace(part, details=[*part.details, _IF_MEANT])
        else:
            yield part


def keep_their_labels(runs: Iterable[Fingerprint], *, has_gold: bool) -> bool:
    """Whether these runs should agree on labels. With gold, a label may change for the better."""
    return not has_gold and all(run.is_greedy for run in runs)


def flag_for(controls: Sequence[TextPair], healthy: Sequence[TextPair]) -> Flag:
    """Return a function that gives the first fault that any measure finds in one answer."""
    flags: list[tuple[Measure, Flag]] = []
    for measure in MEASURES:
        if readable := list(filter(measure.reads, controls)):
            flags.append((measure, measure.flag_for(readable, [*filter(measure.reads, healthy)])))

    def first_fault(pair: TextPair) -> str | None:
        faults = (flag(pair) for measure, flag in flags if measure.reads(pair))
        return next(filter(None, faults), None)

    return first_fault
