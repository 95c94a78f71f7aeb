"""How far the tokens of an answer are from what the quiet engine makes of them.

A token's *margin* is what neither the model nor the request explains, in nats. In a plain greedy
answer, that is how far it trails the likeliest token. analysis/draws.py has it for any other.
"""

import zlib
from collections.abc import Sequence

from msgspec import Struct

SAMPLE = 2000
"""The most answers of one step whose tokens or texts are compared."""
CLIP = 2.0
"""In a mean, no margin counts for more than this, so that a few tokens cannot decide it."""
_TOKENS_A_SPIKE = 50
"""A healthy mixture of experts has a margin over the clip at most this often. Means omit those."""


class Scored(Struct, kw_only=True, omit_defaults=True):
    """One answer's margins."""

    id: str
    mean: float
    worst: float
    excerpt: str = ""
    """The text around the worst token, with the unlikely ones marked. Empty if there are none."""
    by_logprobs: bool = False
    """Its margins are from the log probabilities of its decoding."""

    @classmethod
    def of(cls, id_: str, margins: Sequence[float], *, by_logprobs: bool = False) -> "Scored":
        spikes = min(sum(each > CLIP for each in margins), 1 + len(margins) // _TOKENS_A_SPIKE)
        mean = (sum(min(each, CLIP) for each in margins) - CLIP * spikes) / len(margins)
        worst = round(max(margins), 4)
        return cls(id=id_, mean=round(max(0, mean), 6), worst=worst, by_logprobs=by_logprobs)


class Draws(Struct, kw_only=True, omit_defaults=True):
    """What a step's scored answers show of how their tokens were chosen."""

    greedy: int = 0
    strayed: int = 0
    """Of the greedy answers, those that often took a token well behind the likeliest."""
    under_top_p: int = 0
    past_top_p: int = 0
    """Of the tokens drawn under a top-p, those that were outside it."""
    past_it_at_one: int = 0
    """Those that a temperature of 1, which a server falls back to, would not explain either."""
    surprises: dict[int, int] = {}
    """For draws between the two likeliest: how many had each surprise, in hundredths."""


def sample_key(record_id: str) -> int:
    """Return a record's place in the random order by which a step's answers are sampled."""
    return zlib.crc32(record_id.encode(errors="replace")) * 2654435761 % 2**32
