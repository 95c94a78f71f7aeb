"""Checks a delivered row by its text: the request is sent again, and the answers are compared."""

import math
from collections.abc import Awaitable, Callable, Mapping

import numpy as np

from pytest_batchgpu.checks.measures.spoiled import share_of_swaps_seen
from pytest_batchgpu.checks.yardstick import Extractor, Yardstick, healthy_rate
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.progress import DONE
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.routes.answer import Answer, text_of
from pytest_batchgpu.routes.reader import decode_saved
from pytest_batchgpu.routes.requests import prompt_text
from pytest_batchgpu.text import one_line

Ask = Callable[[Entry], Awaitable[Answer]]

ROWS_TO_LEARN_FROM = 400
_FALSE_FLAGS = 0.0025
"""The share of a healthy engine's rows that may be taken for bad."""
_FEWEST_TRIES = 8
_MOST_TRIES = 24
_RELEARN_AT = 4
"""The yardstick is made anew when so many times the rows are done."""


class AskingAgain:
    """A healthy engine changes some answers too, but soon gives a row's own again, or one like it.

    So a row that is flagged is asked until one answer clears it. How often follows from how often
    the rehearsal's answers were flagged. The yardstick learns from the job's own rows.
    """

    def __init__(
        self, journal: Journal, rehearsal: Rehearsal, extractors: Mapping[str, Extractor]
    ) -> None:
        self._journal = journal
        self._healthy = rehearsal.steady_pairs
        self._extractors = extractors
        pairs = rehearsal.healthy_pairs
        then = Yardstick([pair._replace(after=pair.before) for pair in pairs], pairs, extractors)
        rate = (
            healthy_rate(sum(bool(then.fault(pair)) for pair in pairs), len(pairs)) if pairs else 1
        )
        self._tries = min(_MOST_TRIES, max(_FEWEST_TRIES, math.ceil(rate / _FALSE_FLAGS)))
        self._yardstick = then
        self._seen = 1.0
        self._learned_from = 0

    async def check(self, entry: Entry, ask: Ask) -> tuple[str | None, float]:
        """Return the row's fault, and the share of swapped rows that this would notice."""
        if self._journal.totals.done > _RELEARN_AT * self._learned_from:
            self._learn()
        yardstick = self._yardstick
        delivered = self._pair_at(entry)
        pairs = []
        for _ in range(self._tries):
            answer = await ask(entry)
            if not answer.fault:
                pairs.append(delivered._replace(before=answer.text))
                if yardstick.is_cleared(pairs):
                    return None, self._seen
        if not pairs:
            return None, 0.0
        fault = yardstick.fault_beside(pairs)
        again = one_line(pairs[0].before, 120)
        shown = f'{fault}: "{one_line(delivered.after, 120)}", and "{again}" when asked again'
        return fault and shown, self._seen

    def _learn(self) -> None:
        journal = self._journal
        done = journal.positions_in(DONE)
        keys = np.frombuffer(journal.batch.keys, np.uint64)[done]
        chosen = done[np.argsort(keys)[-ROWS_TO_LEARN_FROM:]]
        pairs = [self._pair_at(journal.batch[position]) for position in chosen.tolist()]
        # A real swap is seldom with a row that the yardstick knows, so the trial holds some out.
        held_out = pairs[::4] if len(pairs) == ROWS_TO_LEARN_FROM else []
        known = [pair for pair in pairs if pair not in held_out]
        self._yardstick = Yardstick(known, self._healthy, self._extractors)
        self._seen = share_of_swaps_seen(held_out or known, self._yardstick.fault)
        self._learned_from = len(done)

    def _pair_at(self, entry: Entry) -> TextPair:
        """Return a row's answer, paired with itself. Of several samples, its key picks one."""
        result = self._journal.result_at(entry.position)
        choices = decode_saved(entry.request, result.reply).comparable
        key = self._journal.batch.keys[entry.position]
        text = text_of(choices[key % len(choices)]) if choices else ""
        return TextPair(entry.id, prompt_text(entry.body), text, text, result.model or None)
