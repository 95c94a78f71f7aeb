"""Checks each token of an answer against the log probabilities that were reported as it was drawn.

There are two questions. Did the loaded engine compute what a quiet one does? That is the *spread*,
to which the draw adds no noise. And could the request's settings have drawn this token?
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from pytest_batchgpu.evidence.margins import Draws
from pytest_batchgpu.routes.answer import Place, Tokens
from pytest_batchgpu.routes.decoding import Decoding

_LARGEST_VOCABULARY = 2**18
_UNHEARD_OF = 1e-3
"""Without a top-p, a token is outside if all that are as unlikely have at most this share."""
_ROUNDING = 0.02
_CLEARLY = 0.1
_NARROWEST_DEFAULT_TOP_P = 0.7
_TELLING_GAP = 2.0
_NOT_ITS_OWN = 10.0
"""The margin of a token that was reported with the value of another."""
_NOT_RAW = 0.5
"""With a larger mean spread, the reported values may already have the temperature in them."""
_WELL_BEHIND = 1.0
_STRAY_SHARE = 0.1
_STRAY_TOKENS = 3


def spread(drawn: Place, scored: Place) -> float:
    """Return how far the gap between any two tokens moved from the decoding to the rescoring.

    A grammar renormalises the first list over the tokens that it allows, which changes no gap.
    """
    shared = drawn.listed.keys() & scored.listed
    moves = [drawn.own - scored.own, *(drawn.listed[id_] - scored.listed[id_] for id_ in shared)]
    # A token that the rescoring does not list was at most as likely as the last that it does.
    # The answer's own token is listed however unlikely it is, so the very last may be that.
    ascending = sorted(scored.listed.values())
    last = ascending[1] if len(ascending) > 1 else 0.0
    unlisted = [value - last for id_, value in drawn.listed.items() if id_ not in shared]
    return max(moves + unlisted) - min(moves)


def margins_of(tokens: Tokens, scored: Sequence[Place], decoding: Decoding) -> list[float]:
    """Return, for each token, the nats that neither the model nor the request explains."""
    margins = list(map(spread, tokens.drawn, scored))
    for at, (token, place) in enumerate(
        zip(tokens.output, tokens.drawn[: len(margins)], strict=False)
    ):
        if _is_another_tokens(place, token):
            margins[at] = max(margins[at], _NOT_ITS_OWN)
    top_k = decoding.top_k or 0
    for at, (rivals, rescored) in enumerate(_rivals(tokens, decoding, scored)):
        margins[at] = max(margins[at], _outside(tokens.drawn[at], rivals, decoding))
        if not decoding.is_masked and 0 < top_k <= len(rescored):
            margins[at] = max(margins[at], rescored[top_k - 1] - scored[at].own)
    return margins


def count_draws(draws: Draws, tokens: Tokens, scored: Sequence[Place], decoding: Decoding) -> None:
    """Add what an answer shows of its request's temperature and top-p."""
    if statistics.fmean(map(spread, tokens.drawn, scored)) > _NOT_RAW:
        return
    rows = [
        (p, r) for p, (r, _) in zip(tokens.drawn, _rivals(tokens, decoding, scored), strict=False)
    ]
    if decoding.temperature == 0:
        count_greedy(draws, [_outside(place, rivals, decoding) for place, rivals in rows])
        return
    at_one = decoding._replace(temperature=max(1, decoding.temperature))
    for place, rivals in rows:
        if (decoding.top_p or 1) < 1:
            draws.under_top_p += 1
            draws.past_top_p += _top_p_edge(place, rivals, decoding) - place.own > _CLEARLY
            draws.past_it_at_one += _top_p_edge(place, rivals, at_one) - place.own > _CLEARLY
        if (surprise := _second_choice(place, rivals, decoding)) is not None:
            hundredths = round(100 * surprise)
            draws.surprises[hundredths] = draws.surprises.get(hundredths, 0) + 1


def count_greedy(draws: Draws, margins: Sequence[float]) -> None:
    behind = sum(margin > _WELL_BEHIND for margin in margins)
    draws.greedy += bool(margins)
    draws.strayed += behind >= max(_STRAY_TOKENS, _STRAY_SHARE * len(margins))


def _is_another_tokens(place: Place, token: int) -> bool:
    """Whether the token is not listed, though its value would be. A spread needs two tokens."""
    if token in place.listed or min(place.listed, default=-1) < 0:
        return False
    return place.own > min(*place.listed.values(), math.log(1 / 2))


def _rivals(
    tokens: Tokens, decoding: Decoding, scored: Sequence[Place]
) -> Iterator[tuple[list[float], list[float]]]:
    """Yield the listed values that no penalty lowered, from the largest: as drawn, and as rescored.

    A penalty only lowers tokens that the text already has, so its size need not be known.
    """
    has_ids = all(id_ >= 0 for id_ in tokens.drawn[0].listed)
    is_penalised = decoding.is_penalised is not False
    if decoding.is_steered or (not has_ids and (is_penalised or decoding.is_masked)):
        return
    seen = set(tokens.prompt) if is_penalised else set()
    for token, *places in zip(tokens.output, tokens.drawn, scored, strict=False):
        drawn, rescored = (
            sorted((v for id_, v in place.listed.items() if id_ not in seen), reverse=True)
            for place in places
        )
        yield drawn, rescored
        if is_penalised:
            seen.add(token)


def _outside(place: Place, rivals: Sequence[float], decoding: Decoding) -> float:
    """Return how far the token is below the least likely one that could have been drawn."""
    if not rivals:
        return 0.0
    tail = max(_UNHEARD_OF, 1 - (decoding.top_p or 1)) / _LARGEST_VOCABULARY
    edge = rivals[0] + decoding.temperature * math.log(max(tail, decoding.min_p or 0))
    if decoding.temperature:
        edge = max(edge, _top_p_edge(place, rivals, decoding))
    if 0 < (top_k := decoding.top_k or 0) <= len(rivals):
        edge = max(edge, rivals[top_k - 1])
    return max(0.0, edge - place.own)


def _top_p_edge(place: Place, rivals: Sequence[float], decoding: Decoding) -> float:
    """Return the value of the rival that surely fills the top-p, or minus infinity."""
    values = place.listed.values()
    if (
        not rivals or decoding.temperature > 1
    ):  # The tokens that are not listed may then outweigh all.
        return -math.inf
    best = max(values)

    def weight(value: float) -> float:
        return math.exp((value - best) / decoding.temperature)

    # The unlisted tokens weigh most if each is as likely as the last listed one.
    unlisted = max(0, 1 - sum(map(math.exp, values))) / math.exp(max(min(values), -700))
    most = sum(map(weight, values)) + unlisted * weight(min(values))
    filled = zip(rivals, itertools.accumulate(map(weight, rivals)), strict=True)
    enough = ((decoding.top_p or 1) + _ROUNDING) * most
    return next((value for value, above in filled if above > enough), -math.inf)


def _second_choice(place: Place, rivals: Sequence[float], decoding: Decoding) -> float | None:
    """If one of the two likeliest was drawn, return whether it was the second, less its chance.

    The mean of that is zero at the right temperature. A near tie says little about it, and weighs
    less. Requests with a seed share their luck, so they show nothing.
    """
    two = sorted(place.listed.values(), reverse=True)[:2]
    if decoding.is_seeded or decoding.top_k == 1 or len(two) < 2 or two != list(rivals[:2]):
        return None
    odds = math.exp((two[1] - two[0]) / decoding.temperature)
    top_p = _NARROWEST_DEFAULT_TOP_P if decoding.top_p is None else decoding.top_p
    is_allowed = 1 / (1 + odds) < top_p - _ROUNDING and odds > (decoding.min_p or 0) + _ROUNDING
    is_a_tie = len(rivals) > 2 and rivals[2] == two[1]
    if place.own not in two or two[0] == two[1] or is_a_tie or not is_allowed:
        return None
    return ((place.own == two[1]) - odds / (1 + odds)) * min(1, -math.log(odds) / _TELLING_GAP)
