"""Makes records of a dataset's rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.row import Row, as_id, is_blank
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import question_in
from pytest_batchgpu.routes.table import ROUTES, for_route, route_at, without_url
from pytest_batchgpu.settings.schema import Data, Settings
from pytest_batchgpu.text import abbreviate, one_line
from pytest_batchgpu.workload.bad_rows import BadRow, RowError
from pytest_batchgpu.workload.multiple_choice import option_columns
from pytest_batchgpu.workload.prompts import identity_of
from pytest_batchgpu.workload.record import Record, Roles
from pytest_batchgpu.workload.sharegpt import as_messages, is_sharegpt
from pytest_batchgpu.workload.sources import RowSource
from pytest_batchgpu.workload.template import Template, joined, text_in_cell

ID_FIELDS = ("custom_id", "id")
PROMPT_FIELDS = (
    "question", "prompt", "problem", "input", "text", "conversations", "instruction", "messages",
    "turns",
)  # fmt: skip
ANSWER_FIELDS = ("answer", "target", "gold", "expected")
_AFTER_AN_INSTRUCTION = ("input", "context", "text")
"""What an ``instruction`` works on, as in Alpaca and Dolly."""
FIRST_ROWS = 20
"""How many rows are read to find the columns: a line of JSON may leave out null ones."""
_NO_TEXT = "the request has no messages or prompt with text. Add one."


class Dataset:
    """Each row, in order, as a record or as a bad row. Repeated ids are not looked for.

    The input of a job has no gold answers to read. With ``any_route``, a Batch line for an unknown
    route is a record without a question.
    """

    def __init__(
        self, name: str, settings: Settings, *, is_input: bool = False, any_route: bool = False
    ) -> None:
        data = settings.data
        self.source = RowSource(name, data, prefers_tests=not is_input)
        self.delimiter: str | None = None
        """The first file's. It is set when iteration starts."""
        self._data = data
        self._in_the_template = Template(settings.prompt.template or "").own_names
        self._reads_gold = not is_input and data.answer_field != ""
        self._any_route = any_route

    def __iter__(self) -> Iterator[Record | BadRow]:
        data = self._data
        usual = [*PROMPT_FIELDS, *self._in_the_template]
        rows = self.source.rows([data.prompt_field] if data.prompt_field else usual)
        try:
            first = list(itertools.islice(rows, FIRST_ROWS))
        except NoHeader as error:
            raise InputError(
                f"{error} Name the prompts' column in data.prompt_field. If the table has no"
                " header, give its number there, counting from 0."
            ) from None
        if not first:
            return
        self.delimiter = first[0].delimiter
        roles = _roles(first, data, self._in_the_template)
        for position, row in enumerate(itertools.chain(first, rows)):
            id_ = as_id(row.get(roles.id)) if roles.id else str(position)
            try:
                yield self._record(row, id_, roles)
            except RowError as error:
                yield BadRow(row, id_, error.reason)

    def first(self) -> Record | None:
        return next((each for each in self if isinstance(each, Record)), None)

    def _record(self, row: Row, id_: str | None, roles: Roles) -> Record:
        if id_ is None:
            _required(row, str(roles.id), "id")
            raise RowError(row.where, "the id must be a string or a number. Correct it.")
        answer = self._gold_in(row, roles) if self._reads_gold else None
        if roles.is_batch:
            body = self._request_in(row)
        elif isinstance(question := _question_in(row, roles), list):
            messages = as_messages(question, row.where) if is_sharegpt(question) else question
            body = _with_text(row, {"messages": messages})
        else:
            return Record(id_, question, answer, row.where, row.fields, None, roles)
        question = question_in(body) or identity_of(body)
        return Record(id_, question, answer, row.where, row.fields, body, roles)

    def _gold_in(self, row: Row, roles: Roles) -> str | None:
        if name := roles.answer or self._data.answer_field:
            return text_in_cell(_required(row, name, "answer"), row.where)
        if row.name_of(ANSWER_FIELDS):
            raise InputError(
                f"{row.where}: this has a gold answer, and the first rows have none. Add theirs,"
                ' or set data.answer_field = "".'
            )
        return None

    def _request_in(self, row: Row) -> Body:
        body = row.nested("body")
        if not isinstance(body, dict):
            raise RowError(row.where, _NO_TEXT)
        if not (url := row.get("url")):
            return without_url(_with_text(row, body))
        if route := route_at(url):
            return for_route(_with_text(row, body), route)
        if not self._any_route:
            raise InputError(
                f"{row.where}: a stage cannot judge the answers of {one_line(str(url), 80)}. It"
                f" knows {', '.join(ROUTES)}. batchgpu run relays any route."
            )
        return body


def _question_in(row: Row, roles: Roles) -> str | list[Any]:
    """Return a row's text, or its conversation."""
    if roles.is_by_template:
        return joined(row, roles.prompt)
    prompt = _required(row, roles.prompt[0], "prompt")
    if not isinstance(prompt, list):
        return joined(row, roles.prompt)
    if not (prompt and all(isinstance(each, str) for each in prompt)):
        return prompt
    if not (text := prompt[0] if roles.has_turns else "\n\n".join(prompt)).strip():
        raise RowError(row.where, _NO_TEXT)
    return str(text)


def _roles(first: Sequence[Row], data: Data, in_the_template: Sequence[str]) -> Roles:
    """Take the prompt's columns from the first row that has any, or else from the template."""
    columns = Row("", {name: None for row in first for name in row.fields})
    answers = ANSWER_FIELDS if data.answer_field is None else [data.answer_field]

    def roles_by(row: Row, prompt: Iterable[str], **kind: bool) -> Roles:
        return Roles(
            id=_field(row, data.id_field, ID_FIELDS),
            prompt=tuple(prompt),
            answer=columns.name_of(filter(None, answers)),
            options=option_columns(Row("", columns.fields | row.fields)),
            columns=tuple(columns.fields),
            **kind,
        )

    for row in first:
        if data.prompt_field is None and isinstance(row.nested("body"), dict):
            return roles_by(row, ["body"], is_batch=True)
        if prompt := _prompt_fields(row, columns, data):
            return roles_by(row, prompt)
    if named := [column for name in in_the_template if (column := columns.name_of([name]))]:
        return roles_by(first[0], dict.fromkeys(named), is_by_template=True)
    raise InputError(
        f"{first[0].where}: none of the fields {abbreviate(list(columns.fields), 12)} is known as a"
        " prompt. Name the right one in data.prompt_field."
    )


def _prompt_fields(row: Row, columns: Row, data: Data) -> tuple[str, ...]:
    if (name := _field(row, data.prompt_field, PROMPT_FIELDS)) is None:
        return ()
    instruction = row.name_of(["instruction"])
    is_half = name == instruction or name.lower() in _AFTER_AN_INSTRUCTION
    if data.prompt_field is None and instruction and is_half:
        return instruction, *filter(None, [columns.name_of(_AFTER_AN_INSTRUCTION)])
    return (row.name_of([name]) or name,)


def _field(row: Row, configured: str | None, usual: Iterable[str]) -> str | None:
    """Return the configured field, or else a usual one. An empty setting means there is none."""
    return row.name_of(usual) if configured is None else configured or None


def _required(row: Row, name: str, role: str) -> Any:
    value = row.get(name)
    if is_blank(value):
        raise RowError(
            row.where,
            f"the {role} field {name!r} is missing or empty (the row has"
            f" {abbreviate(list(row.fields), 12)}). Fill it in, or set data.{role}_field.",
        )
    return value


def _with_text(row: Row, body: Body) -> Body:
    if not identity_of(body).strip():
        raise RowError(row.where, _NO_TEXT)
    return body
