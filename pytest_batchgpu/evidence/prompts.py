"""What a run found out about long prompts."""

import math
from typing import Literal

from msgspec import Struct


class Padding(Struct, kw_only=True):
    """How the long_inputs step lengthened its prompts."""

    aim: Literal["context", "real input"]
    aimed_tokens: int
    """The context limit, or the length of the real input's longest prompt."""
    affordable_tokens: int | None = None
    """The length that the time budget allowed, if that was less."""
    chars_per_token: float | None = None
    """Of the filler, by the engine's own counts. None if they did not grow with it."""
    filler_chars: dict[str, int] = {}
    """For each padded record, by id."""
    has_a_control: bool = True
    """The padded prompts are also sent to a quiet engine."""
    reading_s: float = 0.0
    """An estimate of how long the engine takes to read them all."""


class CutPrompt(Struct, kw_only=True):
    """A record whose count of prompt tokens did not grow when text was added to it."""

    id: str
    chars: int
    tokens: int


def most_padded(batch_size: int) -> int:
    """Return how many prompts of a batch are padded if time allows: 16 or an eighth, up to half."""
    return min(max(16, math.ceil(batch_size / 8)), math.ceil(batch_size / 2))
