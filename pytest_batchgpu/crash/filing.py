"""Finds answers that a job filed under another record's id, and never on evidence of chance.

A long text is traced by itself. A label, a number or a code could be anyone's, so those take a
*probe*: a replay in which every record gets one of two answers, by lot. A column that then holds
two values, as often as the lots fell, comes from the answer. Its rows have to match the lots, and
in every other trial it has to hold what it did in the one with no stop.
"""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from pytest_batchgpu.crash.calls import Calls
from pytest_batchgpu.crash.values import Values, plain
from pytest_batchgpu.routes.exchange import Reply

Saved = Mapping[str, Values]
_DISTINCTIVE_CHARS = 32
_ENOUGH_TRACED = 0.9
_MOST_PROBES = 6
_SHARES = (1 / 3, 1 / 5, 1 / 4)
"""For each probe, the share of records with the second answer. All have to show a misfiling."""


class Filing:
    def __init__(self, calls: Calls, prompts: Mapping[str, str]) -> None:
        self._calls = calls
        self._prompts = {id_: plain(prompt) for id_, prompt in prompts.items()}
        self.columns: Collection[str] = ()
        """Those that a probe has shown to come from the answer."""
        self._reference: Saved = {}

    def matched(self, saved: Saved, misfiled: Collection[str]) -> int:
        """Count the rows that are seen to hold their own answer, or a part of it."""
        said = self._said()
        by_text = {
            id_
            for id_, values in saved.items()
            if any(
                text.strip() and text in said.get(id_, "") for text in map(plain, values.values())
            )
        }
        by_a_probe = saved.keys() - set(misfiled) if self.columns else set()
        return len(by_text | by_a_probe)

    def is_traced_by_its_text(self, saved: Saved) -> bool:
        said = self._said()
        own = 0
        everything = "".join(said.values())
        for id_, values in saved.items():
            answer = said.get(id_, "")
            texts = (text for text in self._long_texts(id_, values) if text in answer)
            own += any(everything.count(text) == answer.count(text) for text in texts)
        return own >= _ENOUGH_TRACED * len(saved) > 0

    def misfiled(self, saved: Saved) -> list[str]:
        said = self._said()
        everything = "".join(said[id_] for id_ in said if id_ in self._prompts)
        untraced = "".join(said[asked] for asked in said if asked not in self._prompts)
        copies = Counter(text for values in saved.values() for text in {*values.values()})

        def has_anothers_text(id_: str, values: Values) -> bool:
            texts = self._long_texts(id_, {k: v for k, v in values.items() if copies[v] <= 2})
            is_own = any(text in said.get(id_, "") or text in untraced for text in texts)
            return not is_own and any(everything.count(text) == 1 for text in texts)

        def has_changed(id_: str, values: Values) -> bool:
            before = self._reference.get(id_, values)
            is_settled = len(self._calls.answers.get(id_, ())) == 1
            return is_settled and any(before.get(c) != values.get(c) for c in self.columns)

        return [id_ for id_, v in saved.items() if has_anothers_text(id_, v) or has_changed(id_, v)]

    def probe(
        self, reference: Saved, replay: Callable[[Mapping[str, Reply]], Saved | None], seed: int
    ) -> list[str]:
        """Find the ``columns``, and return the records that a probe shows to be misfiled.

        ``reference`` is what the job saved with no stop. ``replay`` returns None when out of time.
        """
        ids = list(self._prompts)
        rng = random.Random(seed)
        for first, second in self._pairs_of_replies(reference):
            accused: dict[str, list[str]] | None = None
            for share in _SHARES:
                chosen = set(rng.sample(ids, max(1, round(share * len(ids)))))
                if (saved := replay({i: second if i in chosen else first for i in ids})) is None:
                    return []
                found = _against_the_lots(saved, ids, chosen)
                if accused is None and found and not any(found.values()):
                    self.columns = list(found)
                    self._reference = reference
                    return []
                accused = {
                    c: found[c] for c in (found if accused is None else accused) if found.get(c)
                }
                if not accused:
                    self.columns = [c for c in found if not found[c]]
                    self._reference = reference
                    break
            if accused:
                return max(accused.values(), key=len)
            if self.columns:
                break
        return []

    def _pairs_of_replies(self, saved: Saved) -> Iterator[tuple[Reply, Reply]]:
        """Pair the commonest answer with others, first with those that were saved otherwise."""
        answers = {id_: self._calls.answers[id_][-1] for id_ in saved if id_ in self._calls.answers}
        record_of = {answer.text: id_ for id_, answer in answers.items()}
        texts = [text for text, _ in Counter(each.text for each in answers.values()).most_common()]
        if len(texts) < 2:
            return
        first, *others = (record_of[text] for text in texts)
        others.sort(key=lambda id_: len(saved[id_].items() & saved[first].items()))
        for other in others[:_MOST_PROBES]:
            yield answers[first].reply, answers[other].reply

    def _said(self) -> dict[str, str]:
        return {
            record: "\n".join(dict.fromkeys(plain(t) for each in answers for t in each.traces))
            for record, answers in self._calls.answers.items()
        }

    def _long_texts(self, id_: str, values: Values) -> list[str]:
        texts = (plain(text).strip() for text in values.values())
        prompt = self._prompts.get(id_, "")
        return [text for text in texts if len(text) >= _DISTINCTIVE_CHARS and text not in prompt]


def _against_the_lots(saved: Saved, ids: Sequence[str], chosen: set[str]) -> dict[str, list[str]]:
    """For each column with two values as often as the lots fell, list the rows that differ."""
    found = {}
    for column in dict.fromkeys(name for values in saved.values() for name in values):
        cells = {id_: saved.get(id_, {}).get(column) for id_ in ids}
        counts = Counter(cells.values()).most_common()
        if len(counts) == 2 and counts[1][1] == len(chosen):
            found[column] = [id_ for id_ in ids if (cells[id_] == counts[1][0]) != (id_ in chosen)]
    return found
