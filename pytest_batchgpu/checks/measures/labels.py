"""How often labels, short JSON fields and a ranking's top documents differ from their controls."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from pytest_batchgpu import units
from pytest_batchgpu.analysis.flaws import LABEL_CHARS
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms
from pytest_batchgpu.checks.verdicts import decide, failed
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.verdict import LabelChange, Verdict
from pytest_batchgpu.files.nested import leaves
from pytest_batchgpu.routes.sketch import sketch_in
from pytest_batchgpu.routes.thoughts import visible_part
from pytest_batchgpu.stats import fisher
from pytest_batchgpu.text import abbreviate, one_line, without_a_fence

NO_LABELS = "gates.min_agreement needs answers that are short labels, JSON objects or rankings."
_HEALTHY = 0.06
"""A healthy GPU changes up to about this share of greedy verdicts."""
_WELL_BEYOND = 0.1
_NEAR_CHANCE = 0.2
_UNUSUAL = 0.05
"""The controls are asked again when their known noise gives so many changes this seldom."""
_STEADY = 0.9
"""A field that agrees this often is no excuse for a change in those after it."""
_STEADY_AT_NIGHT = 0.8
"""At night, an answer is held only to a label that agreed this often in the rehearsal."""
_LABEL_WORDS = 3
_MOST_FIELDS = 30
_COMMON = 5
"""A value is shown only if so many answers have it. A rarer one may be someone's name."""
_WHOLE = ""
"""The field of an answer that is not a JSON object."""
_BEST = "best document"
_BEST_FEW = "best three documents"


class Field(NamedTuple):
    key: str
    values: list[tuple[str, str | None, str | None]]
    """Each record's id, with the value in its control and in its answer."""
    is_direct: bool
    """Little comes before it: no thought or prose, whose rewording could change it."""
    is_a_label: bool
    """It is a choice of a word or two, and not a phrase that can be reworded."""

    @property
    def name(self) -> str:
        if self.key in (_BEST, _BEST_FEW):
            return f"the {self.key}"
        return f"the field {one_line(self.key, 50)}" if self.key else "the labels"

    @property
    def changed(self) -> Harm:
        return Harm.among(sum(old != new for _, old, new in self.values), len(self.values))

    @property
    def changed_by_chance(self) -> float:
        """The share that would change if the answers were dealt out at random."""
        counts = Counter(new for *_, new in self.values)
        return 1 - sum(counts[old] for _, old, _ in self.values) / len(self.values) ** 2

    def changes(self, when: str) -> list[LabelChange]:
        counts = Counter(value for _, *both in self.values for value in set(both))

        def shown(value: str | None) -> str:
            if value is None:
                return "(none)"
            return one_line(value, LABEL_CHARS) if counts[value] >= _COMMON else "(other)"

        found: dict[tuple[str, ...], list[str]] = {}
        for id_, *both in self.values:
            if both[0] != both[1]:
                found.setdefault(tuple(map(shown, both)), []).append(id_)
        changes = [LabelChange(when, self.key, old, new, ids) for (old, new), ids in found.items()]
        return sorted(changes, key=lambda change: -len(change.ids))


def _changed_labels(pairs: Sequence[TextPair], terms: Terms) -> Iterator[Part]:
    fields = _fields(pairs)
    if not fields:
        if terms.min_agreement is not None and terms.needs_labels:
            yield failed(NO_LABELS)
        return
    shares = ", ".join(f"{units.share(1 - f.changed.mean)} in {f.name}" for f in fields)
    overview = decide(True, f"Agreement with the controls: {shares}.")
    overview.changes = [change for field in fields for change in field.changes(terms.when)]
    yield overview
    noise = {field.key: field.changed for field in _fields(terms.noise())}
    for field in fields:
        yield from _against_its_tolerance(field, noise.get(field.key), terms)


def _against_its_tolerance(field: Field, own: Harm | None, terms: Terms) -> Iterator[Part]:
    """``own`` is how often the controls change the field when they are asked again."""
    harm = field.changed
    floor = terms.min_agreement
    is_steady = terms.labels_are_steady and field.is_direct and field.is_a_label
    kept = (
        f"{units.share(1 - harm.mean)} of {units.count(harm.records, 'answer')} kept {field.name}"
        f" {terms.when}"
    )
    if floor is None and harm.mean <= max(_WELL_BEYOND, terms.allowed):
        return
    if floor is not None:
        tolerance = 1 - floor
        yardstick = f"gates.min_agreement = {units.share(floor)}"
    elif own and (own.mean > _HEALTHY or not is_steady):
        tolerance = max(_WELL_BEYOND, own.most())
        yardstick = f"{units.share(1 - own.mean)} of {own.records:,} controls keep it"
        if is_steady:  # Greedy labels that are mostly chance are a fault at every batch size.
            tolerance = min(tolerance, max(_NEAR_CHANCE, field.changed_by_chance / 2))
    else:
        tolerance = _WELL_BEYOND if is_steady else 1
        yardstick = f"a healthy GPU keeps {1 - _HEALTHY:.0%} or more"
    matters_now = terms.same_model and floor is None and (is_steady or terms.exact)
    if matters_now and _needs_more_noise(harm, own):
        claim = f"That the load changes no labels: only {kept}, and their noise is not well known."
        yield Verdict(verdict="pass", message="", wants=["noise"], unproven=[claim])
    changed = [id_ for id_, old, new in field.values if old != new]
    yield Finding(
        harm=harm,
        tolerance=tolerance if floor is not None else max(tolerance, terms.allowed),
        summary=f"Only {kept}, and {yardstick}.",
        details=[f"  id {abbreviate(changed, 10)}"],
        is_limit=floor is not None,
        is_past_limit=floor is not None and terms.exact and 1 - harm.mean < floor - 1e-12,
        is_quiet=True,
        wants="pairs" if terms.same_model else None,
        observed=1 - harm.mean,
        limit=1 - tolerance,
    )


def _needs_more_noise(changed: Harm, own: Harm | None) -> bool:
    """Whether more changed than the few controls that were asked twice explain."""
    if own and 2 * own.records >= changed.records:
        return False
    by_the_noise = (
        fisher(round(own.total), own.records, round(changed.total), changed.records) if own else 0
    )
    return max(by_the_noise, changed.chance(_WELL_BEYOND)) < _UNUSUAL


def _flag_for(_controls: Sequence[TextPair], healthy: Sequence[TextPair]) -> Flag:
    steady = [
        field.key
        for field in _fields(healthy)
        if field.is_direct and 1 - field.changed.mean >= _STEADY_AT_NIGHT and field.key != _BEST_FEW
    ]

    def flag(pair: TextPair) -> str | None:
        was = _values_in(pair.before)
        now = _values_in(pair.after)
        changed = any(name in was and was[name] != now.get(name) for name in steady)
        return "another label" if changed else None

    return flag


def _fields(text_pairs: Sequence[TextPair]) -> list[Field]:
    """Return each short field that most controls have, the most changed first."""
    pairs = [(pair.id, _values_in(pair.before), _values_in(pair.after)) for pair in text_pairs]
    keys = Counter(key for _, before, _ in pairs for key in before).most_common(_MOST_FIELDS)
    usual = {key for key, count in keys if 2 * count >= len(pairs)}
    in_order = dict.fromkeys(key for _, before, _ in pairs for key in before if key in usual)
    lead = statistics.median(
        [len(t.before) - len(visible_part(t.before)) for t in text_pairs] or [0]
    )
    found = []
    for key in in_order:
        values = [(id_, old.get(key), new.get(key)) for id_, old, new in pairs if key in old | new]
        olds = [old for _, old, _ in values if old is not None]
        length = statistics.median(map(len, olds))
        words = statistics.median(len(old.split()) for old in olds)
        field = Field(key, values, lead <= LABEL_CHARS, words <= _LABEL_WORDS and key != _BEST_FEW)
        if length <= LABEL_CHARS:
            found.append(field)
        if 1 - field.changed.mean < _STEADY:
            lead += length
    return sorted(found, key=lambda each: -each.changed.mean)


def say_the_same(first: str, second: str) -> bool:
    """Whether two answers differ at most in form, as in a label's case or the spaces in JSON."""
    return first == second or (not sketch_in(first) and _values_in(first) == _values_in(second))


def _values_in(text: str) -> dict[str, str]:
    if sketch := sketch_in(text):
        best = {_BEST: str(sketch.ranking[0])} if sketch.ranking else {}
        few = ", ".join(map(str, sorted(sketch.ranking[:3])))
        return best | {_BEST_FEW: few} if len(sketch.ranking) >= 3 else best
    answer = visible_part(text).strip()
    try:
        document = msgspec.json.decode(without_a_fence(answer), type=dict)
        return dict(leaves(document))
    except (ValueError, RecursionError):
        return {_WHOLE: answer.strip(".\"'*").casefold()}


LABELS = Measure(reads=lambda _: True, judge=_changed_labels, flag_for=_flag_for)
