"""Checks one row's answer by itself, without a gold answer. A job and an audit both do."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pytest_batchgpu.analysis.flaws import flaw_in
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.routes.answer import Choice, text_of
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.prompting import first_gold_in
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Scorer
from pytest_batchgpu.workload.scorers import is_built_in, make_scorer
from pytest_batchgpu.workload.user_scorers import ScorerFailed


@dataclass(frozen=True)
class RowCheck:
    minds_flaws: bool = False
    scorer: Scorer | None = None
    """The user's own, if it needs no gold answer."""
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, settings: Settings, *, has_gold: bool | None = None) -> Self:
        """``has_gold`` is the rehearsal's. Without one, the dataset is read to find that out."""
        minds_flaws = settings.limits.max_bad_records != 1
        name = settings.scorer
        if name is None or is_built_in(name):
            return cls(minds_flaws)
        scorer = make_scorer(name, settings)
        if scorer.reads_gold and (_has_gold(settings) if has_gold is None else has_gold):
            note = f"The scorer {name} reads a gold answer, so it does not check the rows."
            return cls(minds_flaws, notes=[note])
        return cls(minds_flaws, scorer)

    def fault(self, prompt: str, choices: Sequence[Choice], record: Record | None) -> str | None:
        """Say why the choices are no answer. Only a scorer needs the ``record``."""
        for choice in choices:
            if self.minds_flaws and (flaw := flaw_in(choice, prompt)):
                return f"the answer has {flaw}"
            if self.scorer and record:
                try:
                    if self.scorer.score(text_of(choice), record).answer is None:
                        return "the scorer rejects the answer"
                except ScorerFailed as error:
                    return f"the scorer failed on the answer: {error.cause}"
        return None


def _has_gold(settings: Settings) -> bool:
    with contextlib.suppress(InputError):  # The stages' dataset need not be here at night.
        return first_gold_in(settings.dataset, settings) is not None
    return True
