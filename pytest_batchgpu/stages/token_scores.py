"""Has the quiet engine score the answers that it wrote under load, token by token.

Whether an answer is right is another score, which the recorder gives.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import structs

from pytest_batchgpu import checks
from pytest_batchgpu.analysis.draws import count_draws, count_greedy, margins_of
from pytest_batchgpu.checks.margins import LEAST_MAX_MARGIN
from pytest_batchgpu.checks.pairs import pairing
from pytest_batchgpu.engines.protocol import TokenScore
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.margins import CLIP, Scored
from pytest_batchgpu.evidence.probe import SCORED_ANSWERS
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.decoding import Decoding
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.logprobs import asking_for_logprobs
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.stages.kept_tokens import Kept, KeptTokens
from pytest_batchgpu.stages.recorder import Meter
from pytest_batchgpu.text import one_line

_LEAST_S = 10.0
"""Any stage may spend this long."""
_SHARE_OF_OTHER_STEPS = 0.3
_LEAST_ANSWERS = 2
_LEAST_IN_MAIN = 8
_AT_ONCE = 4
_TOKENS_AT_ONCE = 4096
_CONTEXT_TOKENS = 10
_MOST_EXCERPTS = 16


def abilities_of(engine: EngineHandle, request: Body) -> tuple[bool, bool]:
    """Try whether the engine can score its answers, and whether it reports their decoding too."""
    if not route_of(request).streams:
        return False, False
    field = "messages" if "messages" in request else "prompt"
    own: Body = {field: request.get(field), "model": request.get("model"), "return_token_ids": True}
    # The run's own prompt could be too long to score.
    short = own | {
        field: [{"role": "user", "content": "Hello"}] if field == "messages" else "Hello"
    }

    def tokens_of(body: Body) -> Tokens | None:
        return engine.generate([body], max_tokens=2)[0].tokens

    def scored(body: Body) -> Tokens | None:
        tokens = tokens_of(body)
        with naming_the_scoring():
            return tokens if tokens and engine.score([tokens])[0] else None

    # An engine that gives no token ids may be no general model, so it gets no made-up prompt.
    if not (tokens_of(own) and scored(short)):
        return False, False
    tokens = scored(asking_for_logprobs(short))
    return True, bool(tokens and tokens.drawn)


@contextmanager
def naming_the_scoring() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(
            f"{error}\nThat was while it scored its answers, which needs spare GPU memory, and"
            " which your job does not do. To judge by text alone, set fidelity.time_share = 0."
        ) from None


class StageScorer:
    """Scores a sample of each step's answers, a few at a time, until its time is up.

    An answer that is the same as its control is counted and not scored. One with a token far off is
    scored a second time, and the places where the two scorings disagree are left out.
    """

    def __init__(
        self,
        stage: StageEvidence,
        engine: EngineHandle,
        kept: KeptTokens,
        meter: Meter,
        redact: Callable[[str], str],
    ) -> None:
        self._stage = stage
        self._engine = engine
        self._kept = kept
        self._meter = meter
        self._redact = redact
        self._on_padding_s = 0.0
        self._done: dict[str, set[str]] = defaultdict(set)
        """The ids that each step's scoring has got past."""
        self._of_the_first_step: dict[str, list[TokenScore]] = {}

    def spelled(self, answer: Kept, length: int) -> list[TokenScore] | None:
        """Return the plain scores of a main step's answer, for so many of its first tokens."""
        if known := self._of_the_first_step.get(answer.outcome.id):
            return known[:length]
        first = structs.replace(answer.ids, output=answer.ids.output[:length])
        return self._engine.score([first])[0]

    def score_steps(self) -> None:
        """Score each step's sample. The main step comes last, and gets what time is left."""
        stage = self._stage
        stages = stage.run.stages
        timed_s = sum(step.elapsed_s for each in stages for step in each.steps)
        earned_s = stage.run.settings.fidelity.time_share * timed_s
        allowed_s = max(_LEAST_S, earned_s - sum(each.scoring_s for each in stages))
        self._kept.look_for_a_penalty(stage.main)
        judged = [step for step in stage.steps if checks.fidelity.name not in step.kind.opts_out]
        others = [step for step in judged if step.kind is not MAIN]
        for step in others:
            self.score(step, allowed_s * _SHARE_OF_OTHER_STEPS / len(others))
        self.score(stage.main, allowed_s - stage.saved.scoring_s)

    def score(self, step: Step, seconds: float) -> bool:
        """Go on with a step's sample for so long. Return whether any of it was left."""
        began = self._now()
        done = self._done[step.name]
        left = [each for each in self._kept.of(step) if each.outcome.id not in done]
        sample = [each for each in left if each.has_logprobs or each.decoding.takes_the_likeliest]
        least = _LEAST_IN_MAIN if step.kind is MAIN else _LEAST_ANSWERS
        if step.kind is MAIN and self._stage.number == 1:  # These are every later step's controls.
            least = SCORED_ANSWERS
        tried = same = refused = 0
        for group, skipped in self._groups(step, sample):
            if group and tried >= least and self._now() > began + seconds:
                break
            done.update(each.outcome.id for each in group + skipped)
            step.too_long += sum(not self._engine.may_score(each.ids) for each in skipped)
            same += sum(self._engine.may_score(each.ids) for each in skipped)
            tried += len(group)
            refused += self._score_together(step, group)
            label = f"stage {self._stage.number} {step.name}, scoring"
            self._meter.show(label, tried + same, len(sample))
        step.unscored += refused
        # Only changed answers are scored. Scale the unchanged count by the share that was, to keep
        # the rate unbiased.
        if refused:
            same = same * (tried - refused) // tried
        step.unchanged += same
        self._stage.saved.scoring_s += self._now() - began
        return bool(sample)

    def _now(self) -> float:
        """A clock that stops for padded prompts, whose time long_inputs.time_budget covers."""
        return time.monotonic() - self._on_padding_s

    def _groups(
        self, step: Step, sample: Sequence[Kept]
    ) -> Iterator[tuple[list[Kept], list[Kept]]]:
        """Yield a few answers to score together, and those between them that are not scored.

        An answer that came out the same at two loads owes nothing to the load, and costs no time.
        """
        pair = pairing(self._stage, step)

        def is_unchanged(outcome: Outcome) -> bool:
            found = None if step.kind.is_gathered else pair(outcome)
            return found is not None and found.before.text_hash == outcome.text_hash

        at_once = min(_AT_ONCE, *(each.batch_size for each in self._stage.ramp_so_far))
        most_tokens = self._engine.info.scoring_limit or _TOKENS_AT_ONCE
        group: list[Kept] = []
        skipped: list[Kept] = []
        for each in sample:
            if is_unchanged(each.outcome) or not self._engine.may_score(each.ids):
                skipped.append(each)
                continue
            if group and (len(group) == at_once or _size([*group, each]) > most_tokens):
                yield group, skipped
                group = []
                skipped = []
            group.append(each)
        yield group, skipped

    def _score_together(self, step: Step, group: Sequence[Kept]) -> int:
        """Return how many the engine refused."""
        asked_at = time.monotonic()
        answers = [each.tokens for each in group]
        found = self._engine.score(answers)
        for kept, tokens, scores in zip(group, answers, found, strict=True):
            if scores:
                step.scores.append(self._scored(step, kept, tokens, scores))
        if any(each.outcome.padded for each in group):
            self._on_padding_s += time.monotonic() - asked_at
        return sum(not scores for scores in found)

    def _scored(self, step: Step, kept: Kept, tokens: Tokens, scores: list[TokenScore]) -> Scored:
        margins = token_margins(tokens, scores, kept.decoding)
        if step.kind is MAIN and self._stage.number == 1 and not kept.has_logprobs:
            self._of_the_first_step[kept.outcome.id] = scores
        far = min(CLIP, LEAST_MAX_MARGIN[kept.has_logprobs], self._stage.limits.max_margin or CLIP)
        if max(margins) > far and (again := self._engine.score([tokens])[0]):
            margins = where_they_agree(margins, token_margins(tokens, again, kept.decoding))
        if kept.has_logprobs:
            count_draws(step.draws, tokens, [each.place for each in scores], kept.decoding)
        elif kept.decoding.is_penalised is False:
            count_greedy(step.draws, margins)
        scored = Scored.of(kept.outcome.id, margins, by_logprobs=kept.has_logprobs)
        worse = sum(each.worst >= scored.worst for each in step.scores)
        if scored.worst > far and worse < _MOST_EXCERPTS:
            spelled = scores if scores[0].word else self._engine.score([kept.ids])[0]
            scored.excerpt = self._excerpt(spelled or scores, margins, far)
        return scored

    def _excerpt(self, scores: Sequence[TokenScore], margins: Sequence[float], far: float) -> str:
        place = max(range(len(margins)), key=margins.__getitem__)
        around = range(max(0, place - _CONTEXT_TOKENS), min(len(margins), place + _CONTEXT_TOKENS))
        words = (f"[[{scores[n].word}]]" if margins[n] > far else scores[n].word for n in around)
        text = f'"...{"".join(words)}..."'
        if scores[place].margin:
            text += f', in place of "{scores[place].likeliest}"'
        return one_line(self._redact(text), 300)


def token_margins(tokens: Tokens, scores: Sequence[TokenScore], decoding: Decoding) -> list[float]:
    if tokens.drawn:
        return margins_of(tokens, [each.place for each in scores], decoding)
    return [each.margin for each in scores]


def where_they_agree(first: Sequence[float], second: Sequence[float]) -> list[float]:
    """A place that two quiet scorings see very differently is noisy in itself, and counts as 0."""
    pairs = map(sorted, zip(first, second, strict=True))
    return [low if high - low <= max(CLIP / 2, low / 2) else 0.0 for low, high in pairs]


def _size(group: Sequence[Kept]) -> int:
    return sum(len(each.ids.prompt) + len(each.ids.output) for each in group)
