"""One batch that holds the longest prompts, and some that are lengthened with filler text.

The time budget covers what the long prompts add to an ordinary batch, with their control or
their token scores.
"""

import bisect
import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence

from pytest_batchgpu.evidence.prompts import Padding, most_padded
from pytest_batchgpu.routes.requests import prompt_length, token_limit
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.prompt_sizing import (
    CAUTIOUS_CHARS_PER_TOKEN,
    PrefillCost,
    measure_prefill,
    size_up,
)
from pytest_batchgpu.stages.recorder import Task
from pytest_batchgpu.workload.filler import filler
from pytest_batchgpu.workload.prompts import DEFAULT_MAX_TOKENS
from pytest_batchgpu.workload.record import Record

FULLNESS = 0.9
"""Padding fills this share of the room between a prompt and the length that it aims at."""
_FEWEST_TO_PAIR = 8
"""Fewer pairs could not fail a statistical test, even if every answer were lost."""
_LEAST_ROOM = 32
_QUIET_BATCH_SIZE = 4


def long_inputs(context: StepContext) -> None:
    with context.sampler.phase("warming"):
        tasks = _Chooser(context).choose()
    random.Random(0).shuffle(tasks)
    context.record(tasks, context.stage.main.batch_size)


def long_control(context: StepContext) -> None:
    """The padded prompts of long_inputs again, a few at a time: their control."""
    padding = context.stage.saved.padding
    if padding and padding.filler_chars and padding.has_a_control:
        tasks = _padded_tasks(context.main_records, padding)
        context.record(tasks, min(_QUIET_BATCH_SIZE, max(1, context.stage.plan.batch_size // 2)))


class _Chooser:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._workload = context.workload
        self._main = context.stage.main
        self._size = max(self._main.batch_size, min(4, len(self._main.ids)))
        self._budget_s = context.settings.long_inputs.time_budget
        self._known = {outcome.id: outcome.prompt_tokens for outcome in self._main.outcomes}
        self._typical = sorted(context.main_records, key=self._tokens)[len(self._main.ids) // 2]

    def choose(self) -> list[Task]:
        """Return the batch: the longest real records, padded ones, and typical ones to fill it."""
        context = self._context
        real = self._workload.real_input
        by_length = sorted(self._workload.records, key=self._chars, reverse=True)
        groups = [by_length[: math.ceil(self._size / 4)]]
        groups += [real.longest[: math.ceil(self._size / 8)]] if real else []
        padding = context.stage.saved.padding = self._aim()
        reach = self._target(padding) if padding else self._tokens(by_length[0])
        room = max(_LEAST_ROOM, int(reach - self._tokens(self._typical)))
        cost = measure_prefill(
            context.engine, self._workload, self._typical, room, self._budget_s / 20
        )

        allowance_s = self._budget_s / 3 / len(groups)
        longest = [each for group in groups for each in self._within(group, cost, allowance_s)]
        spent_s = sum(self._extra_s(each, cost) for each in longest)
        self._budget_s -= min(spent_s, self._budget_s / 3)
        tasks = {record.id: Task(record) for record in longest}
        others = [record for record in context.main_records if record.id not in tasks]
        others = others[: max(0, self._size - len(tasks))]
        tasks |= {record.id: Task(record) for record in others}
        if padding:
            self._pad(others, padding, cost)
            tasks |= {task.id: task for task in _padded_tasks(others, padding)}
        return list(tasks.values())

    def _aim(self) -> Padding | None:
        """Aim at the real input's longest prompt if that is known, or else at the context limit."""
        context = self._context
        real = self._workload.real_input
        limit = context.stage.run.context_limit
        if real:
            longest = real.longest[0]
            counted = size_up(context.engine, self._workload, longest).prompt_tokens
            tokens = counted or int(self._tokens(longest))
            if limit is None or tokens + self._answer_tokens(longest) < limit:
                return Padding(aim="real input", aimed_tokens=tokens)
        return Padding(aim="context", aimed_tokens=limit) if limit else None

    def _target(self, padding: Padding, record: Record | None = None) -> int:
        """Return the most prompt tokens that a record may be padded to."""
        answer = self._answer_tokens(record or self._typical)
        most = padding.aimed_tokens - (answer if padding.aim == "context" else 0)
        return min(most, padding.affordable_tokens or most)

    def _within(self, records: Sequence[Record], cost: PrefillCost, s: float) -> Iterator[Record]:
        """Yield the first record, and as many more as take ``s`` seconds over typical ones."""
        for place, record in enumerate(records):
            if (s := s - self._extra_s(record, cost)) < 0 and place:
                return
            yield record

    def _pad(self, records: Sequence[Record], padding: Padding, cost: PrefillCost) -> None:
        """Pad as many records as the budget allows. If it allows none, pad one by less."""
        smallest = min(self._context.stage.ramp_so_far, key=lambda step: step.batch_size)
        answer_s = statistics.median([o.wait_s for o in smallest.answered] or [0])

        def seconds(count: int, tokens: float) -> float:
            read_twice = 2 * count * (cost.seconds(FULLNESS * tokens) - cost.fixed_s)
            return read_twice + math.ceil(count / _QUIET_BATCH_SIZE) * answer_s

        target = self._target(padding)
        most = most_padded(self._size)
        count = bisect.bisect(range(1, most + 1), self._budget_s, key=lambda n: seconds(n, target))
        if count == 0:  # The control's answer takes its time whatever the padding.
            spare_s = max(self._budget_s, answer_s + self._budget_s / 2)
            tokens = bisect.bisect(range(target), spare_s, key=lambda n: seconds(1, n))
            padding.affordable_tokens = max(1, tokens) if tokens < target else None
        padding.chars_per_token = cost.chars_per_token
        for record in self._by_usual_answers(records)[: max(1, count)]:
            room = FULLNESS * (self._target(padding, record) - self._tokens(record))
            if room >= _LEAST_ROOM:
                padding.filler_chars[record.id] = cost.chars(room - 16)
        padded = len(padding.filler_chars)
        padding.reading_s = padded * cost.seconds(FULLNESS * self._target(padding))
        wants_same_texts = self._context.stage.limits.min_identical is not None
        padding.has_a_control = padded >= _FEWEST_TO_PAIR or wants_same_texts

    def _by_usual_answers(self, records: Sequence[Record]) -> list[Record]:
        """Put answers of the usual length first. A long one would hold up the control."""
        lengths = {outcome.id: outcome.output_length for outcome in self._main.outcomes}
        usual = statistics.median(lengths.values())
        return sorted(records, key=lambda record: abs(lengths.get(record.id, 0) - usual))

    def _extra_s(self, record: Record, cost: PrefillCost) -> float:
        usual_s = cost.seconds(self._tokens(self._typical))
        return max(0, cost.seconds(self._tokens(record)) - usual_s)

    def _answer_tokens(self, record: Record) -> int:
        request = self._workload.request(record)
        return token_limit(request) or (DEFAULT_MAX_TOKENS if route_of(request).limit_field else 0)

    def _chars(self, record: Record) -> int:
        return prompt_length(self._workload.request(record))

    def _tokens(self, record: Record) -> float:
        return self._known.get(record.id) or self._chars(record) / CAUTIOUS_CHARS_PER_TOKEN + 50


def _padded_tasks(records: Iterable[Record], padding: Padding) -> list[Task]:
    chars = padding.filler_chars
    return [Task(each, filler(chars[each.id], each.id)) for each in records if each.id in chars]
