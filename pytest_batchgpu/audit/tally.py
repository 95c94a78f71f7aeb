"""Counts how often each id was answered."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from pytest_batchgpu.audit.outputs import OutputReader, OutputRow
from pytest_batchgpu.audit.replies import RowState
from pytest_batchgpu.files.cells import unescaped
from pytest_batchgpu.routes.models import ModelName

_ANSWERED = 1
_FAILED = 2
_REPEATED = 4
_IN_ERROR_FILE = 8


class Audit(Struct, kw_only=True):
    records: int
    missing: list[str]
    duplicated: list[str]
    unexpected: list[str]
    failed: list[str]
    torn: int
    ignored: list[str]
    """Files in the output folder that hold no ids."""
    bare: int
    """Rows that hold nothing but an id."""
    cut_off: int
    """Answers that reached their limit of tokens."""
    other_models: list[str]
    """Models that replies name, and that no request does."""
    answer_fields: list[str] | None
    """Where the answers were looked for, in rows that are not in a batch service's form."""
    changed: list[str] = []
    """Rows whose input is no longer the one that was answered."""
    refusal_share: float | None = None
    commonest_share: float | None = None
    faults: list[str] = []
    """The limits that the answers miss."""

    @property
    def clean(self) -> bool:
        ids = self.missing or self.duplicated or self.unexpected or self.failed or self.changed
        return not (ids or self.torn or self.faults)


class Tally:
    """Records what was seen of each id, as bit flags so that a million ids fit in memory."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._marks = dict.fromkeys(ids, 0)
        self._unexpected: dict[str, None] = {}
        self._cut_off = 0
        self._answered_by: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        """The ids, by the model that their requests name and the one that their replies do."""

    def __contains__(self, id_: object) -> bool:
        return id_ in self._marks

    def own_spelling(self, id_: str) -> str:
        """Return an id as the input has it. A spreadsheet or a data frame may make 7.0 of 7."""
        if id_ in self._marks:
            return id_
        whole = id_.removesuffix(".0")
        twins = (whole, f"{whole}.0") if whole.isdecimal() else (unescaped(id_),)
        return next((twin for twin in twins if twin in self._marks), id_)

    def add(self, id_: str, state: RowState, *, from_error_file: bool = False) -> None:
        mark = self._marks.get(id_ := self.own_spelling(id_))
        if mark is None:
            self._unexpected[id_] = None
        elif from_error_file:  # A later success, in the output proper, makes up for this.
            self._marks[id_] = mark | _IN_ERROR_FILE
        else:
            again = _REPEATED if mark & (_ANSWERED | _FAILED) else 0
            self._marks[id_] = mark | again | (_FAILED if state is RowState.FAILED else _ANSWERED)
            self._cut_off += state is RowState.CUT_OFF

    def add_all(self, file: Path, results: Iterable[OutputRow]) -> None:
        errors = "error" in file.name.lower()
        for result in results:
            self.add(result.id, result.state, from_error_file=errors and result.failed)
            if result.models:
                self._answered_by[result.models].append(result.id)

    def audit(self, reader: OutputReader) -> Audit:
        other_models = self._fail_the_answers_of_other_models()
        marks = self._marks.items()
        return Audit(
            records=len(marks),
            missing=[id_ for id_, mark in marks if not mark],
            duplicated=[id_ for id_, mark in marks if mark & _REPEATED],
            unexpected=list(self._unexpected),
            failed=[id_ for id_, mark in marks if mark and not mark & _ANSWERED],
            torn=reader.torn,
            bare=reader.bare,
            cut_off=self._cut_off,
            other_models=other_models,
            answer_fields=None if reader.rule.fields is None else list(reader.rule.fields),
            ignored=[str(file) for file in reader.without_ids],
        )

    def _fail_the_answers_of_other_models(self) -> list[str]:
        """Of several models that answered for one, all but the likeliest have failed. List them.

        One model that answered all is listed too if its name is unrelated. That is no failure,
        because a job can be told to use another model than its input names.
        """
        others = set()
        for asked in {asked for asked, _ in self._answered_by}:
            model = ModelName(asked)
            ids = {named: each for (of, named), each in self._answered_by.items() if of == asked}
            ranks = {n: (model.is_surely(n), model.could_be(n), len(ids[n])) for n in ids}
            own = max(ranks, key=ranks.__getitem__)
            if not model.could_be(own):
                others.add(own)
            for named in ids.keys() - {own}:
                others.add(named)
                for id_ in map(self.own_spelling, ids[named]):
                    self._marks[id_] = self._marks[id_] & ~_ANSWERED | _FAILED
        return sorted(others)
