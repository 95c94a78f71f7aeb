"""Has the quiet engine score the answers that it wrote under load, token by token.

Whether an answer is right is another score, which the recorder gives.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pytest_batchgpu import checks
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
_MOST_SECOND_LOOKS = 16
_CONTEXT_TOKENS = 10


def can_score(engine: EngineHandle, request: dict[str, object]) -> bool:
    """Try whether the engine returns an answer's token ids, and can score them."""
    if not route_of(request).streams:
        return False
    [answer] = engine.generate([request], max_tokens=2, return_token_ids=True)
    with naming_the_scoring():
        return bool(answer.tokens and engine.score([answer.tokens])[0])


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

    An answer that is the same as its control is counted and not scored. One with an unlikely token
    is scored a second time, and keeps the smaller margins.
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
        self._second_looks = 0
        self._on_padding_s = 0.0
        self._done_in_main = 0
        self.of_main: dict[str, list[TokenScore]] = {}
        """The scores of the main step's answers, by id."""

    def score_steps(self) -> None:
        """Score each step's sample. The main step comes last, and gets what time is left."""
        stage = self._stage
        began = self._now()
        stages = stage.run.stages
        timed_s = sum(step.elapsed_s for each in stages for step in each.steps)
        earned_s = stage.run.settings.fidelity.time_share * timed_s
        allowed_s = max(_LEAST_S, earned_s - sum(each.scoring_s for each in stages))
        judged = [step for step in stage.steps if checks.fidelity.name not in step.kind.opts_out]
        others = [step for step in judged if step.kind is not MAIN]
        for step in others:
            self._score(step, self._now() + allowed_s * _SHARE_OF_OTHER_STEPS / len(others))
        self._score(stage.main, began + allowed_s)
        stage.saved.scoring_s = self._now() - began

    def score_more(self, seconds: float) -> bool:
        """Go on with the main step's sample. Return whether any of it was left."""
        began = self._now()
        done = self._done_in_main
        self._score(self._stage.main, began + seconds)
        self._stage.saved.scoring_s += self._now() - began
        return self._done_in_main > done

    def _now(self) -> float:
        """A clock that stops for padded prompts, whose time long_inputs.time_budget covers."""
        return time.monotonic() - self._on_padding_s

    def _score(self, step: Step, deadline: float) -> None:
        pair = pairing(self._stage, step)
        sample = self._kept.of(step)
        if for_the_probe := self._makes_the_probe(step):
            least = SCORED_ANSWERS
        else:
            least = _LEAST_IN_MAIN if step.kind is MAIN else _LEAST_ANSWERS
            sample = [each for each in sample if each.greedy]

        def is_unchanged(outcome: Outcome) -> bool:
            found = None if for_the_probe else pair(outcome)
            return found is not None and found.before.text_hash == outcome.text_hash

        done = self._done_in_main if step.kind is MAIN else 0
        tried = same = refused = self._second_looks = 0
        for group, unchanged in self._groups(sample[done:], is_unchanged):
            if group and tried >= least and self._now() > deadline:
                break
            same += unchanged
            done += len(group) + unchanged
            tried += len(group)
            asked_at = time.monotonic()
            found = self._engine.score([each.tokens for each in group])
            if any(each.outcome.padded for each in group):
                self._on_padding_s += time.monotonic() - asked_at
            for each, scores in zip(group, found, strict=True):
                if scores:
                    self._save(step, each, scores)
                else:
                    refused += 1
            label = f"stage {self._stage.number} {step.name}, scoring"
            self._meter.show(label, done, len(sample))
        if step.kind is MAIN:
            self._done_in_main = done
        step.unscored += refused
        # Only changed answers are scored. Scale the unchanged count by the share that was, to keep
        # the rate unbiased.
        step.unchanged += same * (tried - refused) // tried if refused else same

    def _makes_the_probe(self, step: Step) -> bool:
        """A probe needs scores of its own, and can use any answer, greedy or not."""
        return step.kind is MAIN and self._stage.number == 1

    def _groups(
        self, sample: Sequence[Kept], is_unchanged: Callable[[Outcome], bool]
    ) -> Iterator[tuple[list[Kept], int]]:
        """Yield a few answers to score together, and how many unchanged ones lay between them.

        An answer that came out the same at two loads owes nothing to the load, and costs no time.
        """
        at_once = min(_AT_ONCE, *(step.batch_size for step in self._stage.ramp_so_far))
        group: list[Kept] = []
        unchanged = 0
        for each in sample:
            if is_unchanged(each.outcome):
                unchanged += 1
                continue
            group.append(each)
            if len(group) == at_once or sum(_size(k.tokens) for k in group) >= _TOKENS_AT_ONCE:
                yield group, unchanged
                group = []
                unchanged = 0
        yield group, unchanged

    def _save(self, step: Step, answer: Kept, scores: list[TokenScore]) -> None:
        outcome = answer.outcome
        if self._makes_the_probe(step):
            self.of_main[outcome.id] = scores
        if not answer.greedy:
            return
        if _worst(scores) > CLIP and self._second_looks < _MOST_SECOND_LOOKS:
            self._second_looks += 1  # The noise may have been in the scoring.
            [again] = self._engine.score([answer.tokens])
            pairs = zip(scores, again or scores, strict=True)
            scores = [min(pair, key=lambda score: score.margin) for pair in pairs]
        excerpt = self._excerpt(scores) if _worst(scores) > CLIP else ""
        step.scores.append(Scored.of(outcome.id, [score.margin for score in scores], excerpt))

    def _excerpt(self, scores: Sequence[TokenScore]) -> str:
        place = max(range(len(scores)), key=lambda at: scores[at].margin)
        around = scores[max(0, place - _CONTEXT_TOKENS) : place + _CONTEXT_TOKENS]
        text = "".join(f"[[{s.word}]]" if s.margin > CLIP else s.word for s in around)
        return one_line(
            self._redact(f'"...{text}...", in place of "{scores[place].likeliest}"'), 300
        )


def _size(tokens: Tokens) -> int:
    return len(tokens.prompt) + len(tokens.output)


def _worst(scores: Sequence[TokenScore]) -> float:
    return max(score.margin for score in scores)
