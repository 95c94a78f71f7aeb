"""Judges answers that are numbers, such as embeddings, by their distance from their controls.

The yardstick is the *spread*: the usual distance between the controls of two different records.
Rounding moves an answer by a small share of that, and a swap by about all of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import RARE, Harm
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms, is_text
from pytest_batchgpu.checks.verdicts import decide, failed
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.routes.sketch import Floats, Sketch, folded, sketch_in
from pytest_batchgpu.text import abbreviate

FAR = 0.3
DRIFT = 0.15
_LEAST_SPREAD = 0.3
"""As a share of an answer's length. Rounding does not shrink when the records are alike."""
_MANY_PROMPTS = 10

_Sketched = tuple[TextPair, Sketch, Sketch | None]


def _stayed_near(text_pairs: Sequence[TextPair], terms: Terms) -> Iterator[Part]:
    for each in _by_kind(text_pairs).values():
        yield from _moved(each, terms)


def _flag_for(controls: Sequence[TextPair], _healthy: Sequence[TextPair]) -> Flag:
    scales: dict[str, tuple[int, float]] = {}
    for kind, sketched in _by_kind(controls).items():
        width = min(old.rows.shape[1] for _, old, _ in sketched)
        rows = np.vstack([folded(old.rows, width) for _, old, _ in sketched])
        scales[kind] = width, _spread_of(rows)

    def flag(pair: TextPair) -> str | None:
        old = sketch_in(pair.before)
        new = sketch_in(pair.after)
        if old and new and new.head == old.head:
            width, spread = scales.get(old.kind) or (old.rows.shape[1], _spread_of(old.rows))
            if np.linalg.norm(folded(new.rows - old.rows, width), axis=1).max() <= FAR * spread:
                return None
        return "far from its other numbers"

    return flag


def _by_kind(text_pairs: Sequence[TextPair]) -> dict[str, list[_Sketched]]:
    kinds: dict[str, list[_Sketched]] = defaultdict(list)
    for pair in text_pairs:
        if before := sketch_in(pair.before):
            kinds[before.kind].append((pair, before, sketch_in(pair.after)))
    return kinds


def _moved(pairs: list[_Sketched], terms: Terms) -> Iterator[Part]:
    """Measure each vector or score by itself, so that one cannot hide among a request's many."""
    width = min(old.rows.shape[1] for _, old, _ in pairs)
    ids = []
    olds = []
    news = []
    for pair, old, new in pairs:
        rows = new.rows if new and new.head == old.head else np.full_like(old.rows, np.inf)
        count = min(len(old.rows), len(rows))
        ids += [pair.id] * count
        olds.append(folded(old.rows[:count], width))
        news.append(folded(rows[:count], width))
    before = np.vstack(olds)
    after = np.vstack(news)
    total = len(ids)
    spread = _spread_of(before)

    def distances(answers: Floats) -> Floats:
        return np.asarray(np.linalg.norm(answers - before, axis=1) / spread)

    moved = distances(after)
    far = [ids[place] for place in np.argsort(-moved) if moved[place] > FAR]
    usual = float(np.median(moved))
    harm = Harm.among(len(far), total)
    seen = float(np.mean(distances(np.roll(after, 1, axis=0)) > FAR))
    what = "score" if width == 1 else "vector"
    summary = (
        f"By distance, {len(far):,} of {units.count(total, what)} moved far {terms.when}: by over"
        f" {FAR:.0%} of the usual distance between two records."
    )
    yield terms.of_bad_records(
        Finding(
            harm=harm,
            tolerance=RARE,
            summary=summary,
            details=[f"  id {abbreviate([*dict.fromkeys(far)], 3)}"] if far else [],
            wider_bound=Harm.among(len(set(far)), len(pairs)).most() / seen if seen else 1,
        )
    )
    if terms.allowed < 1 / 2:
        yield decide(
            usual <= DRIFT,
            f"The typical answer moved by {units.share(usual)} of the usual distance between two"
            f" records, against {DRIFT:.0%}.",
        )
    if len({pair.asked for pair, *_ in pairs}) >= _MANY_PROMPTS and (after == after[0]).all():
        yield failed(f"All {len(pairs):,} records got the very same numbers, whatever their input.")


def _spread_of(controls: Floats) -> float:
    between = _length(controls - controls.mean(axis=0)) * 2**0.5
    return max(between, _LEAST_SPREAD * _length(controls), 1e-30)


def _length(vectors: Floats) -> float:
    """Return the root mean square of their lengths."""
    return float(np.sqrt(np.mean(np.sum(vectors**2, axis=1))))


DISTANCE = Measure(reads=lambda pair: not is_text(pair), judge=_stayed_near, flag_for=_flag_for)
