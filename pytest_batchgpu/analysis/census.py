"""Counts what many answers show by themselves. A stage, a night and an audit each take one."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis.flaws import marks_of
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.evidence.steps import Marks
from pytest_batchgpu.routes.answer import CUT_OFF, Choice, text_of
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.text import abbreviate, one_line

_MOST_PROMPTS = 4096
_MANY_PROMPTS = 10
_SHARED_PROMPTS = 5
_NEARLY_ALL = 0.9
A_FEW = 3
"""A default limit is not held against fewer answers than this, unless that is all of them."""
_EXAMPLES = 5
_IF_MEANT = "If that is meant, raise gates.max_same_answer."


class Census:
    """Counts every answer, and keeps the marks of an even sample of the different prompts."""

    def __init__(self, read: Callable[[str], str | None] | None = None) -> None:
        """``read`` is a scorer's, and returns None for an unreadable answer."""
        self._read = read
        self.answers = 0
        self.refusals = 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)
        self._sample: dict[tuple[int, str | None], Marks] = {}
        self._stride = 1

    def look_at(
        self, id_: str, request: Body, prompt: str, choices: list[Choice], model: str | None
    ) -> None:
        """Count an answer for all the limits in ``faults``. Numbers have no choices."""
        if not choices:
            return
        marks = marks_of(request, prompt, choices)
        self.add(marks, model)
        if marks.flaw:
            self._note("max_bad_records", id_)
        if any(choice.finish_reason == CUT_OFF for choice in choices):
            self._note("max_truncated", id_)
        elif self._read and self._read(text_of(choices[0])) is None:
            self._note("max_unreadable", id_)

    def add(self, marks: Marks, model: str | None) -> None:
        self.answers += 1
        self.refusals += marks.is_a_refusal
        if marks.prompt % self._stride == 0:
            self._sample.setdefault((marks.prompt, model), marks)
        if len(self._sample) > _MOST_PROMPTS and self._stride < 2**32:
            self._stride *= 2
            self._sample = {key: m for key, m in self._sample.items() if not key[0] % self._stride}

    @property
    def refusal_share(self) -> float | None:
        return self.refusals / self.answers if self.answers else None

    @property
    def commonest_share(self) -> float | None:
        """The share of the different prompts that got the commonest answer."""
        counts = Counter(marks.text for marks in self._sample.values())
        return max(counts.values()) / len(self._sample) if counts else None

    def faults(self, limits: Limits) -> list[str]:
        """Say which limits a finished job misses. Its answers are no sample, so they are exact."""
        return [*self._past_their_limits(limits), *self.sameness(limits)]

    def sameness(self, limits: Limits) -> Iterator[str]:
        """Yield each way in which answers are the same that should differ."""
        limit = limits.max_same_answer
        sample = list(self._sample.values())
        total = len(sample)
        same = max(Counter(each.text for each in sample if each.is_prose).values(), default=0)
        refused = sum(each.is_a_refusal for each in sample)
        if total >= _MANY_PROMPTS and max(same, refused) > limit * total:
            what = "a refusal" if refused >= same else "one and the same long text"
            share = units.share(max(same, refused) / total)
            yield f"{share} of the different prompts got {what}. {_IF_MEANT}"
        copies = [each.has_copies for each in sample if each.has_copies is not None]
        if len(copies) >= _MANY_PROMPTS and sum(copies) > max(limit, _NEARLY_ALL) * len(copies):
            yield (
                f"The samples are identical in {units.share(sum(copies) / len(copies))} of the"
                f" answers that have several. The server may ignore n or temperature. {_IF_MEANT}"
            )
        for (one, other), alike in self._on_shared_prompts().items():
            if len(alike) >= _SHARED_PROMPTS and sum(alike) > max(limit, _NEARLY_ALL) * len(alike):
                yield (
                    f"{one_line(one, 100)} and {one_line(other, 100)} gave identical answers to"
                    f" {units.share(sum(alike) / len(alike))} of the prompts that both got. An"
                    f" adapter may not be applied. {_IF_MEANT}"
                )

    def _on_shared_prompts(self) -> dict[tuple[str, str], list[bool]]:
        """For each two models, whether they wrote the same prose for each prompt that both got."""
        by_prompt: dict[int, dict[str, int]] = defaultdict(dict)
        for (prompt, model), marks in self._sample.items():
            if model and marks.is_prose:
                by_prompt[prompt][model] = marks.text
        found = defaultdict(list)
        for texts in by_prompt.values():
            for one, other in itertools.combinations(sorted(texts), 2):
                found[one, other].append(texts[one] == texts[other])
        return found

    def _note(self, setting: str, id_: str) -> None:
        self._counts[setting] += 1
        if self._counts[setting] <= _EXAMPLES:
            self._examples[setting].append(id_)

    def _past_their_limits(self, limits: Limits) -> Iterator[str]:
        for setting, what in [
            ("max_bad_records", "loop or have broken characters"),
            ("max_truncated", "are cut off at the token limit"),
            ("max_unreadable", "are unreadable to the scorer"),
        ]:
            count = self._counts[setting]
            asked = getattr(limits, setting)
            limit = BAD_RECORDS.default if asked is None else asked
            least = min(A_FEW, self.answers) if asked == getattr(Limits(), setting) else 1
            if count >= least and count > limit * self.answers:
                yield (
                    f"{count:,} of {units.count(self.answers, 'answer')} {what}, which is above"
                    f" gates.{setting} = {units.share(limit)}"
                    f" (such as id {abbreviate(self._examples[setting])})."
                )


def shares_line(refusals: float | None, commonest: float | None) -> str:
    return (
        f"{units.share(refusals)} of the answers are refusals, and the commonest answer went to"
        f" {units.share(commonest)} of the prompts."
    )
