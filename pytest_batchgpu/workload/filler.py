"""Text that lengthens a prompt without changing its answer."""

import random

_SUBJECTS = ["The river", "The old road", "The garden", "The harbor", "The forest", "The town"]
_STATES = ["was quiet", "looked calm", "lay still", "seemed bright", "was cool", "felt warm"]
_TIMES = ["in the morning", "after the rain", "at night", "in the spring", "before dawn"]


def filler(length: int, seed: int | str) -> str:
    """At least ``length`` characters of irrelevant text with no number in it.

    Different seeds give different text, so that padded prompts share no prefix to cache.
    """
    rng = random.Random(seed)
    sentences = []
    total = -1
    while total < length:
        sentences.append(" ".join(map(rng.choice, (_SUBJECTS, _STATES, _TIMES))) + ".")
        total += len(sentences[-1]) + 1
    return " ".join(sentences)
