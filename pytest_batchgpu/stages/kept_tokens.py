"""Asks for the tokens of a sample of each step's answers, and keeps them until they are scored."""

import heapq
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import structs

from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.evidence.margins import SAMPLE, sample_key
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.plan.steps import MAIN, MORE_CONTROL
from pytest_batchgpu.routes.answer import Place, Tokens
from pytest_batchgpu.routes.decoding import Decoding, is_all_text
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.logprobs import asking_for_logprobs
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.settings.schema import Limits

_CLEAN_RECORDS_A_MARGIN = 5
"""So many records, divided by the margin, bound the bad ones under it if all are clean."""
_SHARE_OF_OTHER_STEPS = 1 / 8
_FEW = 32
_NONE = msgspec.msgpack.encode([])
_TOKENS_TO_SEE_A_PENALTY = 500


@dataclass(order=True)
class Kept:
    priority: tuple[bool, int]
    """Padded prompts are few, so they come before the rest."""
    outcome: Outcome = field(compare=False)
    ids: Tokens = field(compare=False)
    packed: bytes = field(compare=False)
    """Its log probabilities. As objects they would take ten times the memory."""
    decoding: Decoding = field(compare=False)

    @property
    def has_logprobs(self) -> bool:
        return self.packed != _NONE

    @property
    def tokens(self) -> Tokens:
        return structs.replace(
            self.ids, drawn=msgspec.msgpack.decode(self.packed, type=list[Place])
        )


class KeptTokens:
    """Log probabilities cost the engine time, so only answers that need them are asked for them."""

    def __init__(self) -> None:
        self.wanted = False
        self.gets_logprobs = False
        self.defaults: Mapping[str, Any] | None = None
        """The model's own settings for sampling, if the engine knows them."""
        self.limits = Limits()
        self._has_no_penalty = False
        self._heaps: dict[str, list[Kept]] = defaultdict(list)

    def asking(self, body: Body, step: Step, id_: str, *, padded: bool) -> Body:
        """Add to a request what its answer's scoring will need."""
        is_scored = step.kind is MORE_CONTROL or not (
            step.kind.fresh_engines or step.kind.is_gathered
        )
        if not (self.wanted and is_scored and route_of(body).streams and is_all_text(body)):
            return body
        with_ids = body | {"return_token_ids": True}
        # A probe can use any answer's tokens.
        if self._decoding_of(body).is_plain or not self.gets_logprobs:
            return with_ids
        is_chosen = padded or sample_key(id_) < self._share_of(step) * 2**32
        return asking_for_logprobs(with_ids) if is_chosen else body

    def add(self, outcome: Outcome, tokens: Tokens, body: Body) -> None:
        ids = structs.replace(
            tokens, prompt=array("i", tokens.prompt), output=array("i", tokens.output), drawn=[]
        )
        priority = outcome.padded, -sample_key(outcome.id)
        packed = msgspec.msgpack.encode(tokens.drawn)
        heap = self._heaps[outcome.step]
        heapq.heappush(heap, Kept(priority, outcome, ids, packed, self._decoding_of(body)))
        if len(heap) > SAMPLE:
            heapq.heappop(heap)

    def look_for_a_penalty(self, step: Step) -> None:
        """A server does not tell its defaults. If greedy answers show no penalty, it has none."""
        doubtful = [
            each
            for each in self.of(step)
            if each.decoding.takes_the_likeliest and each.decoding.is_penalised is None
        ]
        places = [place for each in doubtful for place in each.tokens.drawn]
        if len(places) >= _TOKENS_TO_SEE_A_PENALTY and all(each.is_likeliest for each in places):
            self._has_no_penalty = True
            for each in (each for heap in self._heaps.values() for each in heap):
                each.decoding = each.decoding.assuming_no_penalty()
                if each.decoding.takes_the_likeliest:
                    each.packed = _NONE

    def of(self, step: Step) -> list[Kept]:
        """Return the sample of one of this stage's steps, in the order in which to score it."""
        return sorted(self._heaps[step.name], reverse=True)

    def clear(self) -> None:
        self._heaps.clear()

    def _decoding_of(self, body: Body) -> Decoding:
        decoding = Decoding.of(body, self.defaults)
        return decoding.assuming_no_penalty() if self._has_no_penalty else decoding

    def _share_of(self, step: Step) -> float:
        if step.kind is MORE_CONTROL:
            return 1
        if step.kind is MAIN:
            margin = BAD_RECORDS.size_in(self.limits)
            needed = math.ceil(_CLEAN_RECORDS_A_MARGIN / margin) if margin else SAMPLE
            return max(needed, 2 * _FEW) / len(step.ids)
        return max(_SHARE_OF_OTHER_STEPS, _FEW / max(1, len(step.ids)))
