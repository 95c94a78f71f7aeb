"""Judges answers that are numbers, such as embeddings, by their distance from their controls.

The yardstick is the *spread*: the usual distance between the controls of two different records.
Rounding moves an answer by a small share of that, and a swap by about all of it.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_batchgpu import units
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms, is_text
from pytest_batchgpu.checks.verdicts import decide, failed
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.sketch import Floats, Sketch, folded, sketch_in
from pytest_batchgpu.stats import at_least
from pytest_batchgpu.text import abbreviate

FAR = 0.3
DRIFT = 0.15
_LEAST_SPREAD = 0.3
"""As a share of an answer's length. Rounding does not shrink when the records are alike."""
_HEALTHY_RATE = 0.001
_MANY_PROMPTS = 10

_Sketched = tuple[TextPair, Sketch, Sketch | None]


def _stayed_near(text_pairs: Sequence[TextPair], terms: Terms) -> Iterator[Verdict]:
    kinds = _by_kind(text_pairs)
    for each in kinds.values():
        yield from _judge(each, terms.alpha / len(kinds), terms.when, terms.allowed)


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
            width, spread = scales[old.kind]
            if np.linalg.norm(folded(new.rows - old.rows, width), axis=1).max() <= FAR * spread:
                return None
        return "far from its rehearsed numbers"

    return flag


def _by_kind(text_pairs: Sequence[TextPair]) -> dict[str, list[_Sketched]]:
    kinds: dict[str, list[_Sketched]] = defaultdict(list)
    for pair in text_pairs:
        if before := sketch_in(pair.before):
            kinds[before.kind].append((pair, before, sketch_in(pair.after)))
    return kinds


def _judge(pairs: list[_Sketched], alpha: float, when: str, allowed: float) -> Iterator[Verdict]:
    """Judge each vector or score by itself, so that one cannot hide among a request's many."""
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
    share = len(far) / total
    enough = bisect.bisect(
        range(total + 1), False, key=lambda count: at_least(count, total, _HEALTHY_RATE) <= alpha
    )
    seen = float(np.mean(distances(np.roll(after, 1, axis=0)) > FAR))
    least = max(enough / total, allowed)
    visible = least / seen if least <= seen else None
    ok = len(far) < enough or share <= allowed
    what = "score" if width == 1 else "vector"
    message = (
        f"By distance, {len(far):,} of {units.count(total, what)} moved far {when}: by over"
        f" {FAR:.0%} of the usual distance between two records."
    )
    if not ok:
        message += (
            f" That is more than rounding explains (id {abbreviate([*dict.fromkeys(far)], 3)})."
        )
    elif visible:
        message += f" This could have seen {units.share(visible)} of them swapped."
    yield decide(ok, message, observed=share, limit=visible, samples=total)

    if ok and allowed < 1 / 2:
        drift = f"The typical answer moved by {units.share(usual)} of it, against {DRIFT:.0%}."
        yield decide(usual <= DRIFT, drift if usual <= DRIFT else f"{message} {drift}")
    if (
        len({pair.asked for pair, *_ in pairs}) >= _MANY_PROMPTS
        and (after == after[0]).all()
        and ok
    ):
        yield failed(f"All {len(pairs):,} records got the very same numbers, whatever their input.")


def _spread_of(controls: Floats) -> float:
    between = _length(controls - controls.mean(axis=0)) * 2**0.5
    return max(between, _LEAST_SPREAD * _length(controls), 1e-30)


def _length(vectors: Floats) -> float:
    """Return the root mean square of their lengths."""
    return float(np.sqrt(np.mean(np.sum(vectors**2, axis=1))))


DISTANCE = Measure(reads=lambda pair: not is_text(pair), judge=_stayed_near, flag_for=_flag_for)
