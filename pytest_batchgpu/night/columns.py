"""The columns that a job adds to its input's rows."""

from typing import Any

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.cells import Fields
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.results import SavedResult
from pytest_batchgpu.routes.answer import Answer, text_of
from pytest_batchgpu.routes.constraints import field_names, fields_in
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.table import route_at
from pytest_batchgpu.routes.thoughts import thought_in, without_a_thought
from pytest_batchgpu.text import one_line

ADDED = ("output", "finish_reason", "prompt_tokens", "output_tokens", "error")


class Columns:
    """Adds a row's answer to it. ``prefix`` goes before the name of each added column."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._added = [prefix + name for name in ADDED]
        self._given: set[str] = set()
        self._parsed: dict[str, None] = {}
        """The fields of the requests' schemas."""
        self._taken = {name.lower() for name in self._added}
        """In lower case: a spreadsheet or a database may not tell the cases apart."""

    def check(self, row: Row, request: Body) -> None:
        """Refuse a row with a column that the job would overwrite."""
        names = field_names(request)
        if self._given >= row.fields.keys() and self._parsed.keys() >= set(names):
            return
        self._given.update(row.fields)
        self._parsed |= dict.fromkeys(names)
        written = {f"{self._prefix}{name}".lower() for name in (*ADDED, *self._parsed)}
        for name in sorted(self._given):
            self._taken.add(name.strip().lower())
            if name.strip().lower() in written:
                raise InputError(
                    f"{row.where}: the output would overwrite the column {one_line(name, 60)!r}."
                    ' Set output_prefix, such as to "second_", or rename the column in the input.'
                )

    def joined(self, row: Row, entry: Entry, result: SavedResult, answer: Answer) -> Fields:
        if result.error:
            fields = self._with_added(row, None, answer, result.error["message"], {})
        elif route_at(entry.path) is None:
            fields = self._with_added(row, result.reply.body.decode(), answer, None, {})
        else:
            is_text = answer.choices and not answer.choices[0].tool_calls
            parsed = fields_in(entry.body, answer.choices[0].text) if is_text else {}
            fields = self._with_added(row, _output(answer), answer, None, parsed)
        thoughts = [choice.thought or thought_in(choice.text) for choice in answer.choices]
        if any(thoughts):
            fields[self._beside_the_fields("thought")] = _one_or_all(thoughts)
        if result.server:
            fields[self._beside_the_fields("server")] = result.server
        return fields

    def failed(self, row: Row, error: str) -> Fields:
        return self._with_added(row, None, Answer(), error, {})

    def _with_added(
        self, row: Row, output: object, answer: Answer, error: str | None, parsed: Fields
    ) -> Fields:
        finish_reason = answer.choices[0].finish_reason if answer.choices else None
        added = output, finish_reason, answer.prompt_tokens, answer.output_tokens, error
        return {
            **row.fields,
            **dict(zip(self._added, added, strict=True)),
            **{self._free(name): value for name, value in (self._parsed | parsed).items()},
        }

    def _free(self, name: str) -> str:
        while f"{self._prefix}{name}".strip().lower() in self._taken:
            name = f"output.{name}"
        return self._prefix + name

    def _beside_the_fields(self, name: str) -> str:
        """Name a column that only some jobs have. A structured output's field keeps its name."""
        return self._free(f"reply.{name}" if name in map(str.lower, self._parsed) else name)


def _output(answer: Answer) -> object:
    """Return the text, vector or score, or a list of them if there are several."""
    answers: list[Any] = [without_a_thought(text_of(each)) for each in answer.choices]
    if numbers := answer.numbers:
        answers = (numbers.rows[:, 0] if numbers.kind == "scores" else numbers.rows).tolist()
        if numbers.ranking:
            return [{"index": n, "score": s} for n, s in zip(numbers.ranking, answers, strict=True)]
    return _one_or_all(answers)


def _one_or_all(values: list[Any]) -> object:
    return values[0] if len(values) == 1 else values
