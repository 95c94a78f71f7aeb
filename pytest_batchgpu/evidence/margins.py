"""How far the tokens of an answer trail the ones that the quiet engine would have chosen.

A token's margin is the log probability of the likeliest token at its place, less its own, in nats.
It is zero for the likeliest token, and harmless noise raises it only at near ties.
"""

import statistics
import zlib
from collections.abc import Sequence

from msgspec import Struct

SAMPLE = 2000
"""The most answers of one step whose tokens or texts are compared."""
CLIP = 2.0
"""In a mean, no margin counts for more than this, so that one token cannot decide it."""


class Scored(Struct, kw_only=True, omit_defaults=True):
    """One answer's margins."""

    id: str
    mean: float
    worst: float
    excerpt: str = ""
    """The text around the worst token, with the unlikely ones marked. Empty if there are none."""

    @classmethod
    def of(cls, id_: str, margins: Sequence[float], excerpt: str = "") -> "Scored":
        mean = statistics.fmean(min(margin, CLIP) for margin in margins)
        return cls(id=id_, mean=round(mean, 6), worst=round(max(margins), 4), excerpt=excerpt)


def sample_key(record_id: str) -> int:
    """Return a record's place in the random order by which a step's answers are sampled."""
    return zlib.crc32(record_id.encode(errors="replace")) * 2654435761 % 2**32
