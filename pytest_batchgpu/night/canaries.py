"""*Canaries* are rehearsed records that are sent again. They show a fault that repeats itself."""

import contextlib
from collections.abc import Mapping

from pytest_batchgpu.checks.yardstick import Extractor, Yardstick, healthy_rate
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.requests import read_requests
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.table import request_for
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stats import wilson
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Scorer
from pytest_batchgpu.workload.scorers import make_scorer, reader_of

_FEWEST = 10
_RATE_WITHOUT_PAIRS = {True: 0.1, False: 0.25}
"""For greedy answers and for sampled ones, when the rehearsal answered no record twice."""


class Canaries:
    """Flags a canary that is spoiled beside its rehearsed answer, or wrong where that was right."""

    def __init__(
        self, rehearsal: Rehearsal, settings: Settings, extractors: Mapping[str, Extractor]
    ) -> None:
        main = rehearsal.stage.main
        answered = {outcome.id: outcome for outcome in main.answered}
        saved = [each for each in read_requests(rehearsal.folder) if each.id in answered]
        if len(saved) < _FEWEST:
            saved = []
        self.requests = [(each.id, request_for(each.body)) for each in saved]
        controls = rehearsal.answers([answered[id_] for id_, _ in self.requests])
        self._controls = {pair.id: pair for pair in controls}
        self._yardstick = Yardstick(controls, rehearsal.steady_pairs, extractors)
        self._scorer = _scorer_of(rehearsal, settings)
        # A run saves only the start of a long gold answer. A right answer's reading is all of it.
        read = reader_of(rehearsal.scorer, settings.scoring)
        self._gold: dict[str, Record] = {}
        for pair in controls:
            gold = read(pair.before) if read else answered[pair.id].expected
            record = Record(pair.id, pair.prompt, gold)
            if answered[pair.id].correct and self._is_right(pair.before, record):
                self._gold[pair.id] = record
        healthy = [pair for pair in rehearsal.healthy_pairs if pair.id in self._controls]
        rate = _RATE_WITHOUT_PAIRS[rehearsal.run.fingerprint.is_greedy]
        if healthy:
            rate = healthy_rate(sum(bool(self._fault(pair)) for pair in healthy), len(healthy))
        invalid = wilson(len(main.failed), len(main.outcomes), 0.9)[1] if main.failed else 0
        self.healthy_rate = min(1, rate + invalid)
        """At most this share of a healthy engine's answers is flagged."""

    def fault(self, id_: str, answer: Answer) -> str | None:
        if answer.fault:
            return "no answer"
        return self._fault(self._controls[id_]._replace(after=answer.text))

    def _fault(self, pair: TextPair) -> str | None:
        record = self._gold.get(pair.id)
        if record and not self._is_right(pair.after, record):
            return "wrong, and was right in the rehearsal"
        return self._yardstick.fault(pair)

    def _is_right(self, answer: str, record: Record) -> bool:
        with contextlib.suppress(InputError):  # It may need columns that a run does not save.
            return bool(self._scorer and self._scorer.score(answer, record).correct)
        return False


def _scorer_of(rehearsal: Rehearsal, settings: Settings) -> Scorer | None:
    with contextlib.suppress(InputError):
        return make_scorer(rehearsal.scorer, settings) if rehearsal.run.has_gold else None
    return None
