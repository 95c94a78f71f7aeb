"""Finds the answer among a row's columns, and says how the row's record ended."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from msgspec import structs

from pytest_batchgpu.audit.envelopes import reports_a_failure, state_in_envelope
from pytest_batchgpu.audit.replies import Replies, RowState, failed_if, worst
from pytest_batchgpu.audit.values import ANSWER_FIELDS, finish_reason_in, state_after, state_of
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.requests import question_in
from pytest_batchgpu.text import abbreviate

_NEVER_AN_ANSWER = re.compile(
    r"|id|custom_id|record_?id|index|unnamed: 0|__.*|prompt|question|input|messages|request"
    r"|modelinput|method|url|model|status|status_code|success|errors?|error_message|exception"
    r"|usage|attempts?|retries|timestamp|(finish|stop)_reason|.*(_tokens|_at|_time|_ms|_id)"
    r"|(latency|elapsed|duration)(_s)?"
)
"""Columns that repeat the request, or that describe the call."""


@dataclass(frozen=True)
class AnswerRule:
    id_fields: Collection[str]
    given: Collection[str] = ()
    """The columns that the input had, in lower case."""
    fields: Collection[str] | None = None
    """Those that hold the answer. With None each row is judged alone, and an id is enough."""
    named: bool = False
    """The user named the field, so it counts even in a row of a known form."""

    def state(self, row: Row, replies: Replies) -> RowState:
        added = self.added(row)
        finish_reason = finish_reason_in(added.get("finish_reason") or added.get("stop_reason"))
        about_the_call = {name: added[name] for name in added if name not in (self.fields or ())}
        states = [state_after(finish_reason)]
        if (wrapped := self._in_envelope(row, replies)) is not None:
            states.append(wrapped)
            # In our own table only "error" is about the call. The rest may be the model's fields.
            if "output_tokens" in added:
                about_the_call = {"error": added.get("error")}
        if wrapped is None or self.named:
            states.append(self._answer(row, added, replies, finish_reason))
        return worst([*states, failed_if(reports_a_failure(about_the_call))])

    def fitted_to(self, files: Iterable[Iterable[Row]], empty: Collection[str]) -> "AnswerRule":
        """Choose the answer's fields for a whole output, and refuse if that is a guess.

        ``empty`` are the columns that the input had, with nothing in them.
        """
        # Each pattern of filled and empty columns, with the first row that has it.
        patterns: dict[tuple[tuple[str, bool], ...], str] = {}
        for rows in files:
            for row in rows:
                if self._in_envelope(row, Replies()) is not None:
                    break
                if not reports_a_failure(added := self.added(row)):
                    pattern = tuple(
                        (name, state_of(added[name]) is not RowState.FAILED)
                        for name in candidates(added)
                    )
                    patterns.setdefault(pattern, row.where)
        names = [*dict.fromkeys(name for pattern in patterns for name, _ in pattern)]
        unused = {name for name in empty if not any((name, True) in each for each in patterns)}
        usual = [name for name in names if name in ANSWER_FIELDS]
        usual = [name for name in usual if name not in unused] or usual
        names = [name for name in names if name not in unused]
        for pattern, where in patterns.items():
            filled = dict(pattern)
            rivals = [name for name in usual if name in filled] if usual else names
            if len({filled.get(name, False) for name in rivals}) > 1:
                raise InputError(
                    f"{where}: the answer could be {abbreviate(rivals, 12)}, and only some of"
                    " these are filled in. Name the right one with --answer-field."
                )
        return replace(self, fields=usual or names)

    def _in_envelope(self, row: Row, replies: Replies) -> RowState | None:
        if stale := [name for name in ANSWER_FIELDS if name in self.given]:
            fields = {name: v for name, v in row.fields.items() if name.lower() not in stale}
            row = structs.replace(row, fields=fields)
        return state_in_envelope(row, replies)

    def added(self, row: Row) -> dict[str, object]:
        """Return the columns that the job added, by their names in lower case."""
        id_name = row.name_of(self.id_fields)
        named = {name.strip().lower(): v for name, v in row.fields.items() if name != id_name}
        return {name: value for name, value in named.items() if name not in self.given}

    def _answer(
        self, row: Row, added: dict[str, object], replies: Replies, finish_reason: str | None
    ) -> RowState:
        if self.fields is not None:
            values = [value_at(row, name) for name in self.fields]
        elif added.keys() <= {"method", "url", "body"} and isinstance(row.nested("body"), dict):
            return failed_if(question_in(row.nested("body")))  # It only repeats the request.
        else:
            added.pop("error", None)
            values = [added[name] for name in ANSWER_FIELDS if name in added] or [*added.values()]
            if not values:
                return RowState.ANSWERED
        # A text that the model is known to have written is an answer, even if it is "None".
        # Under an unusual name it may be only a field of that text, which no schema describes.
        is_whole = all(name.lower() in ANSWER_FIELDS for name in self.fields or ())
        texts = replies if is_whole else Replies()
        states = []
        for each in values:
            if finish_reason and isinstance(each, str):
                states.append(texts.state_of_a_text(each, finish_reason))
            else:
                states.append(state_of(each, replies))
        state = min(states, default=RowState.FAILED)  # One field with an answer is enough.
        if not (replies.was_read and len(values) == 1):
            replies.take_as_choices(values)
        return state


def value_at(row: Row, name: str) -> object:
    """Return a column's value, or that of a path into it, such as ``result.label``."""
    if row.name_of([name]):
        return row.get(name)
    column, *path = name.split(".")
    value = row.nested(column)
    for step in path:
        if isinstance(value, list):
            value = {str(place): each for place, each in enumerate(value)}
        value = Row("", value).get(step) if isinstance(value, dict) else None
    return value


def candidates(added: Iterable[str]) -> list[str]:
    return [name for name in added if not _NEVER_AN_ANSWER.fullmatch(name)]
