"""Gathers more evidence for a stage whose gates are undecided.

A verdict says what it ``wants``:

- *pairs*: records that are answered both at the stage's batch size and at a smaller one.
- *answers*: more records at the stage's batch size.
- *repeats*: the main step's records again, which are the only ones that a baseline has.
- *noise*: the controls again, to see how often they change by themselves.
- *scores*: the token scores of more of the main step's answers.
- *controls*: scored answers at a smaller batch size, first to the prompts that look corrupt.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from msgspec import structs

from pytest_batchgpu.checks.definition import Gate
from pytest_batchgpu.checks.margins import control_of
from pytest_batchgpu.checks.pairs import control_steps
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Want
from pytest_batchgpu.plan.steps import MORE, MORE_CONTROL, StepKind
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task
from pytest_batchgpu.stages.token_scores import StageScorer, naming_the_scoring
from pytest_batchgpu.workload.record import Record

_MOST_ROUNDS = 8
_MOST_ANSWERS_TO_A_RECORD = 4
"""Repeats tell harm from noise for one record, and add no new records."""
_LEAST_RECORDS = 50


class RoundRunner(Protocol):
    """What runs a round."""

    def seconds_left(self) -> float: ...

    def send(self, kind: StepKind, tasks: Sequence[Task], batch_size: int) -> None: ...

    def score(self, step: Step, seconds: float) -> bool:
        """Return whether there was an answer left to score."""


class Gatherer:
    """Runs rounds until no gate wants more, one has failed, or the time or the records run out.

    Each round adds about half as much again, so a question that is nearly settled costs little.
    """

    def __init__(
        self, stage: StageEvidence, records: Sequence[Record], source: RoundRunner
    ) -> None:
        self._stage = stage
        self._records = records
        self._source = source

    def gather(self, gates: Collection[Gate]) -> None:
        rounds: dict[Want, Callable[[], bool]] = {
            "noise": self._noise,
            "controls": self._scored_controls,
            "pairs": self._pairs,
            "answers": lambda: self._answers(self._records),
            "repeats": lambda: self._answers(self._records[: self._stage.plan.records]),
            "scores": lambda: self._score(self._stage.main),
        }
        for _ in range(_MOST_ROUNDS):
            stage = _as_if_ended(self._stage)
            verdicts = [gate(stage) for gate in gates]
            # A change of labels may still turn out to be the model's own noise.
            if any(each.verdict == "fail" and "noise" not in each.wants for each in verdicts):
                return
            wants = {want for verdict in verdicts for want in verdict.wants}
            if not any(run() for want, run in rounds.items() if want in wants):
                return

    def _noise(self) -> bool:
        known = _times_answered(self._controls)
        once = [record for record in self._records if known[record.id] == 1]
        count = max(_LEAST_RECORDS, len(known) // 2)
        return self._send_controls(once[: self._affordable(self._controls[-1:], count)])

    def _scored_controls(self) -> bool:
        stage = self._stage
        controls = self._controls
        if not (controls and (control := control_of(stage, stage.main))):
            return False
        scored = Counter(each.id for each in control.scores)
        known = _times_answered(controls)
        flagged = {each.id for each in stage.main.scores if control.flags(each)}
        left = (each for each in self._records if known[each.id] < _MOST_ANSWERS_TO_A_RECORD)
        in_order = sorted(
            left, key=lambda each: (scored[each.id] - (each.id in flagged), known[each.id])
        )
        count = max(_LEAST_RECORDS, len(control.scores), len(flagged))
        has_sent = self._send_controls(in_order[: self._affordable(controls[-1:], count)])
        if has_sent:
            self._score(stage.step(MORE_CONTROL.name))
        return self._score(stage.main) or has_sent

    def _score(self, step: Step) -> bool:
        return self._source.score(step, self._source.seconds_left() / 2)

    def _pairs(self) -> bool:
        """First the controls that are missing, then new records, and then the same ones again."""
        stage = self._stage
        if not (controls := self._controls):
            return False
        known = _times_answered(controls)
        answered = _times_answered([stage.pooled_main])
        count = max(_LEAST_RECORDS, sum(min(known[id_], n) for id_, n in answered.items()) // 2)
        if missing := [each for each in self._records if answered[each.id] and not known[each.id]]:
            count = self._affordable(controls[-1:], max(count, controls[-1].batch_size))
            return self._send_controls(missing[:count])
        count = self._affordable([controls[-1], stage.main], max(count, stage.main.batch_size))
        if not (chosen := self._least_answered(self._records, count)):
            return False
        self._send_controls([each for each in chosen if known[each.id] <= answered[each.id]])
        return self._send(MORE, chosen, answered, stage.main.batch_size)

    def _answers(self, records: Sequence[Record]) -> bool:
        step = self._stage.pooled_main
        count = max(_LEAST_RECORDS, len(step.ids) // 2, step.batch_size)
        chosen = self._least_answered(records, self._affordable([self._stage.main], count))
        return self._send(MORE, chosen, _times_answered([step]), step.batch_size)

    @property
    def _controls(self) -> list[Step]:
        """The last has the largest batch size, which is the quickest way to more controls."""
        return control_steps(self._stage, self._stage.main)

    def _least_answered(self, records: Sequence[Record], count: int) -> list[Record]:
        """Return none if they would not fill a batch. They would not show what a full one does."""
        answered = _times_answered([self._stage.pooled_main])
        most = _MOST_ANSWERS_TO_A_RECORD if _repeats_may_differ(self._stage.pooled_main) else 1
        left = (each for each in records if answered[each.id] < most)
        chosen = sorted(left, key=lambda record: answered[record.id])[:count]
        return chosen if len(chosen) >= self._stage.main.batch_size else []

    def _affordable(self, like: Iterable[Step], count: int) -> int:
        """Return how many of ``count`` records there is time for, in a step like each of these."""
        seconds = sum(step.elapsed_s / len(step.ids) for step in like)
        return max(0, min(count, int(self._source.seconds_left() / seconds))) if seconds else 0

    def _send_controls(self, records: Sequence[Record]) -> bool:
        controls = self._controls
        known = _times_answered(controls)
        return bool(records) and self._send(MORE_CONTROL, records, known, controls[-1].batch_size)

    def _send(
        self, kind: StepKind, records: Sequence[Record], laps: Counter[str], size: int
    ) -> bool:
        if records:
            self._source.send(kind, [Task(each, lap=laps[each.id]) for each in records], size)
        return bool(records)


def _as_if_ended(stage: StageEvidence) -> StageEvidence:
    """A stage is saved as interrupted until it ends, and the gates would fail that."""
    *earlier, own = stage.run.stages
    stages = [*earlier, structs.replace(own, failure=None)]
    return replace(stage, run=structs.replace(stage.run, stages=stages))


def _repeats_may_differ(step: Step) -> bool:
    """Whether asking again can add evidence: no record was repeated yet, or a repeat differed."""
    said = {(each.record_id, each.text_hash, each.good) for each in step.outcomes}
    return len(said) > step.records or len(step.ids) == step.records


def _times_answered(steps: Iterable[Step]) -> Counter[str]:
    return Counter(outcome.record_id for step in steps for outcome in step.outcomes)


@dataclass(frozen=True)
class Rounds:
    """Runs the rounds of a gathering on the warm engine."""

    context_for: Callable[[StepKind], StepContext]
    scorer: StageScorer
    deadline: float

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def send(self, kind: StepKind, tasks: Sequence[Task], batch_size: int) -> None:
        """Add the tasks to the stage's one step of that kind."""
        self.context_for(kind).record(tasks, batch_size)

    def score(self, step: Step, seconds: float) -> bool:
        with naming_the_scoring():
            return seconds > 0 and self.scorer.score(step, seconds)
