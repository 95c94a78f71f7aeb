"""Keeps the token ids of a sample of each step's answers, until they are scored."""

import heapq
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import structs

from pytest_batchgpu.evidence.margins import SAMPLE, sample_key
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.routes.answer import Tokens


@dataclass(order=True)
class Kept:
    priority: tuple[bool, int]
    """Padded prompts are few, so they come before the rest."""
    outcome: Outcome = field(compare=False)
    tokens: Tokens = field(compare=False)
    greedy: bool = field(compare=False)


class KeptTokens:
    def __init__(self) -> None:
        self.wanted = False
        self._heaps: dict[str, list[Kept]] = defaultdict(list)

    def add(self, outcome: Outcome, tokens: Tokens, *, greedy: bool) -> None:
        compact = structs.replace(
            tokens, prompt=array("i", tokens.prompt), output=array("i", tokens.output)
        )
        heap = self._heaps[outcome.step]
        heapq.heappush(
            heap, Kept((outcome.padded, -sample_key(outcome.id)), outcome, compact, greedy)
        )
        if len(heap) > SAMPLE:
            heapq.heappop(heap)

    def of(self, step: Step) -> list[Kept]:
        """Return the sample of one of this stage's steps, in the order in which to score it."""
        return sorted(self._heaps[step.name], reverse=True)

    def clear(self) -> None:
        self._heaps.clear()
