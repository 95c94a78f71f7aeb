"""Measures whether a step's tokens were drawn as their requests asked. This needs no control."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import RARE, Harm
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.evidence.margins import Draws

_ROUGHLY = 0.005
"""The mean surprise that a healthy sampler may have, as its values are rounded."""
_MANY_ANSWERS = 0.25
_WHERE_TO_LOOK = "Look at the server's sampling defaults, and at any gateway before it."


def as_asked(draws: Draws, *, at_the_smallest_batch: bool) -> Iterator[Finding]:
    """Yield the ways in which the draws depart from their requests.

    Under load a greedy answer may stray for other reasons, so there that does not count.
    """
    if draws.strayed and at_the_smallest_batch:
        yield Finding(
            harm=Harm.among(draws.strayed, draws.greedy),
            tolerance=_MANY_ANSWERS,
            summary=(
                f"At temperature 0, {draws.strayed:,} of {units.count(draws.greedy, 'answer')}"
                " often take a token that is well behind the likeliest."
            ),
            details=[f"The server ignores the temperature, or corrupts answers. {_WHERE_TO_LOOK}"],
            is_quiet=True,
        )
    is_too_hot = False
    if draws.surprises:
        sign = 1 if sum(value * count for value, count in draws.surprises.items()) > 0 else -1
        harm = Harm({sign * value / 100: n for value, n in draws.surprises.items()}, is_paired=True)
        is_too_hot = sign > 0 and harm.chance(_ROUGHLY) < RARE  # That widens the top-p too.
        yield Finding(
            harm=harm,
            tolerance=_ROUGHLY,
            looks=2,
            summary=(
                f"In {units.count(harm.records, 'draw')} between two likely tokens, the second won"
                f" {'more' if sign > 0 else 'less'} often than it should."
            ),
            details=[
                "The server ignores the temperature, and samples at a"
                f" {'higher' if sign > 0 else 'lower'} one. {_WHERE_TO_LOOK}"
            ],
            is_quiet=True,
        )
    if draws.past_top_p and not is_too_hot:
        ignored = "top_p, or writes wrong tokens" if draws.past_it_at_one else "the temperature"
        yield Finding(
            harm=Harm.among(draws.past_top_p, draws.under_top_p),
            tolerance=RARE,
            summary=(
                f"{draws.past_top_p:,} of {units.count(draws.under_top_p, 'token')} lie outside"
                " their request's top-p."
            ),
            details=[f"The server ignores {ignored}. {_WHERE_TO_LOOK}"],
            is_quiet=True,
        )
