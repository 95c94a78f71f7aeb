"""How often short labels, and the short fields of JSON answers, agree with their controls."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from pytest_batchgpu import units
from pytest_batchgpu.analysis.texts import LABEL_CHARS
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms
from pytest_batchgpu.checks.verdicts import decide, failed
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.files.nested import leaves
from pytest_batchgpu.routes.thoughts import visible_part
from pytest_batchgpu.stats import wilson
from pytest_batchgpu.text import one_line

NO_LABELS = "gates.min_agreement needs answers that are short labels, or JSON objects."
_LEAST_DISAGREEMENT = 0.2
_STEADY = 0.9
"""A field that agrees this often is no excuse for a change in those after it."""
_STEADY_AT_NIGHT = 0.8
"""A canary is held only to a label that agreed this often in the rehearsal."""
_MOST_FIELDS = 30
_WHOLE = ""
"""The field of an answer that is not a JSON object."""


class Agreement(NamedTuple):
    field: str
    same: int
    total: int
    by_chance: float
    """The share that would agree if the answers were dealt out at random."""
    direct: bool
    """Little comes before it: no thought or prose, whose rewording could change it."""

    @property
    def share(self) -> float:
        return self.same / self.total

    @property
    def name(self) -> str:
        return f"the field {self.field}" if self.field else "the labels"

    def is_near_chance(self, alpha: float) -> bool:
        _, most = wilson(self.same, self.total, 1 - alpha)
        return most < min(1 - _LEAST_DISAGREEMENT, (1 + self.by_chance) / 2)


def _labels_agree(pairs: Sequence[TextPair], terms: Terms) -> Iterator[Verdict]:
    """Report each field's agreement, and fail one that is under ``min_agreement``.

    Where labels are steady, a direct one that agrees little better than chance fails too.
    """
    fields = _agreements(pairs)
    floor = terms.min_agreement
    if not fields:
        if floor is not None and terms.needs_labels:
            yield failed(NO_LABELS)
        return
    shares = ", ".join(f"{units.share(f.share)} in {one_line(f.name, 60)}" for f in fields)
    yield decide(True, f"Agreement with the controls: {shares}.")
    is_tested = terms.labels_are_steady and any(1 - f.share > terms.allowed for f in fields)
    for field in fields:
        best_case = field.share if terms.exact else wilson(field.same, field.total)[1]
        if is_tested and field.direct and field.is_near_chance(terms.alpha / len(fields)):
            yield _disagrees(field, terms.when, f"by chance {units.share(field.by_chance)} would")
        elif floor is not None and best_case < floor:
            yield _disagrees(field, terms.when, f"gates.min_agreement = {units.share(floor)}")


def _flag_for(_controls: Sequence[TextPair], healthy: Sequence[TextPair]) -> Flag:
    fields = _agreements(healthy) if healthy else []
    steady = [each.field for each in fields if each.direct and each.share >= _STEADY_AT_NIGHT]

    def flag(pair: TextPair) -> str | None:
        was = _fields_of(pair.before)
        now = _fields_of(pair.after)
        changed = any(name in was and was[name] != now.get(name) for name in steady)
        return "not the rehearsed label" if changed else None

    return flag


def _disagrees(field: Agreement, when: str, yardstick: str) -> Verdict:
    message = (
        f"Only {units.share(field.share)} of {units.count(field.total, 'answer')} kept"
        f" {one_line(field.name, 60)} {when}, and {yardstick}."
    )
    return decide(False, message, observed=field.share, samples=field.total)


def _agreements(text_pairs: Sequence[TextPair]) -> list[Agreement]:
    """Return one for each short field that most controls have, the least agreeing first."""
    pairs = [(_fields_of(pair.before), _fields_of(pair.after)) for pair in text_pairs]
    names = Counter(name for before, _ in pairs for name in before).most_common(_MOST_FIELDS)
    usual = {name for name, count in names if 2 * count >= len(pairs)}
    in_order = dict.fromkeys(name for before, _ in pairs for name in before if name in usual)
    lead = statistics.median(len(t.before) - len(visible_part(t.before)) for t in text_pairs)
    found = []
    for name in in_order:
        values = [(old.get(name), new.get(name)) for old, new in pairs if name in old | new]
        length = statistics.median(len(old) for old, _ in values if old is not None)
        same = sum(old == new for old, new in values)
        counts = Counter(new for _, new in values)
        if length <= LABEL_CHARS:
            chance = sum(counts[old] for old, _ in values) / len(values) ** 2
            found.append(Agreement(name, same, len(values), chance, direct=lead <= LABEL_CHARS))
        if same < _STEADY * len(values):
            lead += length
    return sorted(found, key=lambda each: each.share)


def _fields_of(text: str) -> dict[str, str]:
    answer = visible_part(text).strip()
    try:
        document = msgspec.json.decode(answer.strip("`").removeprefix("json"), type=dict)
        return dict(leaves(document))
    except (ValueError, RecursionError):
        return {_WHOLE: answer.strip(".\"'*").casefold()}


LABELS = Measure(judge=_labels_agree, flag_for=_flag_for)
