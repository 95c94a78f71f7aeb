"""Checks a delivered row by token scores: the engine reads its own answer, as in a stage."""

import asyncio
import zlib
from array import array
from collections.abc import Sequence
from typing import Self

from msgspec import structs

from pytest_batchgpu.checks.margins import Control, control_from
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.engines.scoring_limit import fitted, may_score
from pytest_batchgpu.engines.timeouts import score_in_time
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.decoding import Decoding, is_all_text
from pytest_batchgpu.routes.exchange import Body, Request
from pytest_batchgpu.routes.logprobs import asking_for_logprobs, asks_for_logprobs
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.routes.table import CHAT, COMPLETIONS, streams_at
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stages.token_scores import token_margins, where_they_agree
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.prompts import with_fields

_AT_ONCE = 4
_NOISY = 0.005
"""A test that flagged more than this share of the rehearsal's answers cannot bound bad rows."""


class CannotScore(Exception):
    """The row has to be checked by its text."""


class TokensDisagree(CannotScore):
    """The tokens do not fit the row's prompt or text. Some servers do that, and so does a swap."""


class Rescoring:
    """Asks for a row's tokens as it is answered, and scores them when its check is due.

    Tokens that fit the model prove nothing if they are another row's. So only a hash of the
    prompt's is kept, the row's own are asked for again, and the answer's have to spell its text.
    """

    def __init__(
        self, engine: Engine, info: EngineInfo, settings: Settings, control: Control
    ) -> None:
        self._engine = engine
        self._info = info
        self._settings = settings
        self._control = control
        self._tests = [
            test
            for test in (control.has_a_far_token, control.is_astray)
            if sum(map(test, control.scores)) <= _NOISY * len(control.scores)
        ]
        self._has_no_penalty = False
        self._gets_logprobs = False
        self._room = asyncio.Semaphore(_AT_ONCE)

    @classmethod
    async def of(
        cls, engine: Engine, info: EngineInfo, settings: Settings, rehearsal: Rehearsal
    ) -> Self | None:
        """Return None unless the rehearsal had token scores, and this engine has them too."""
        main = rehearsal.stage.main
        steps = [step for stage in rehearsal.run.stages for step in stage.steps if step.scores]
        control = control_from(steps, settings.limits.max_margin)
        if control is None or not settings.fidelity.time_share:
            return None
        self = cls(engine, info, settings, control)
        hello: Body = {"messages": [{"role": "user", "content": "Hello"}], "model": info.model}
        request = Request(CHAT.path, hello)
        if not settings.prompt.chat:
            request = Request(COMPLETIONS.path, {"prompt": "Hello", "model": info.model})
        if not (self._tests and await self._first_token(request)):
            return None
        drawn = await self._first_token(Request(request.path, asking_for_logprobs(request.body)))
        self._gets_logprobs = bool(drawn and drawn.drawn)
        self._has_no_penalty = not any(each.by_logprobs for each in main.scores)
        return self

    @property
    def blind_spot(self) -> str:
        if self._control.has_a_far_token in self._tests:
            nats = max(self._control.max_worst.values())
            unseen = f"a wrong token that is within {nats:.3g} nats"
        else:
            unseen = "a single wrong token, because the rehearsal's own answers have such tokens"
        if limit := self._info.scoring_limit:
            unseen += f", or any token after the first {limit:,} of prompt and answer"
        return unseen

    def asking(self, request: Request) -> Request:
        """Add to a request what its answer's scoring will need, if that can be had."""
        body = request.body
        if not (streams_at(request.path) and is_all_text(body)) or body.get("n") not in (None, 1):
            return request
        with_ids = body | {"return_token_ids": True}
        if self._decoding_of(body).is_plain:
            return Request(request.path, with_ids)
        if self._gets_logprobs and not asks_for_logprobs(body):
            return Request(request.path, asking_for_logprobs(with_ids))
        return request

    @staticmethod
    def to_keep(tokens: Tokens) -> Tokens:
        return structs.replace(tokens, prompt=[_hash_of(tokens.prompt)])

    async def fault(self, request: Request, text: str, kept: Tokens) -> str | None:
        """``text`` is the row's, and ``kept`` is what ``to_keep`` made of its tokens."""
        decoding = self._decoding_of(request.body)
        async with self._room:
            own = await self._first_token(request)
            if not own:
                raise CannotScore
            if [_hash_of(own.prompt)] != kept.prompt:
                raise TokensDisagree
            tokens = structs.replace(kept, prompt=own.prompt)
            if (kept.replica or 1) > self._settings.replica_count:  # Its server has gone since.
                raise CannotScore
            if not (
                may_score(tokens, self._info) and (tokens.drawn or decoding.takes_the_likeliest)
            ):
                raise CannotScore
            tokens = fitted(tokens, self._info)
            scores = await self._score(tokens)
            spelled = scores
            if tokens.drawn or len(scores) < len(kept.output):  # Without the prompt, this is cheap.
                words = Tokens(own.prompt[-1:], kept.output, kept.replica, kept.model)
                spelled = await self._score(fitted(words, self._info))
            margins = token_margins(tokens, scores, decoding)
            if self._flags(margins, tokens):
                again = token_margins(tokens, await self._score(tokens), decoding)
                margins = where_they_agree(margins, again)
        if self._flags(margins, tokens):
            place = min(len(spelled) - 1, max(range(len(margins)), key=margins.__getitem__))
            ending = "".join(each.word for each in spelled[max(0, place - 10) : place + 1])
            return f'{max(margins):.3g} nats off, at the end of "{one_line(ending, 120)}"'
        if not spells("".join(each.word for each in spelled), text):
            is_whole = len(spelled) >= len(kept.output)  # The engine may score only a part.
            raise TokensDisagree if is_whole else CannotScore
        return None

    def _flags(self, margins: Sequence[float], tokens: Tokens) -> bool:
        scored = Scored.of("", margins, by_logprobs=bool(tokens.drawn))
        return any(test(scored) for test in self._tests)

    def _decoding_of(self, body: Body) -> Decoding:
        decoding = Decoding.of(body, self._info.defaults)
        return decoding.assuming_no_penalty() if self._has_no_penalty else decoding

    async def _first_token(self, request: Request) -> Tokens | None:
        body = with_fields(request.body, {"max_tokens": 1, "return_token_ids": True})
        body.pop("min_tokens", None)
        request = Request(request.path, body)
        return read(request, await self._engine.send(request)).tokens

    async def _score(self, tokens: Tokens) -> list[TokenScore]:
        [scores] = await score_in_time(self._engine, self._settings, [tokens])
        if not scores:
            raise CannotScore
        return scores


def spells(words: str, text: str) -> bool:
    """Whether the tokens' ``words`` hold the text's letters, in order.

    Outside ASCII a letter can be split over tokens, whose words then lack it. Up to half of the
    text's letters may be missing so.
    """
    shared = set(words) & set(text)

    def letters(of: str) -> str:
        return "".join(c for c in of if c.isalnum() and (c.isascii() or c in shared))

    compared = letters(text)
    return compared in letters(words) and 2 * len(compared) >= sum(map(str.isalnum, text))


def _hash_of(ids: Sequence[int]) -> int:
    return zlib.crc32(array("q", ids))
