"""A prompt's template. A name in braces is a column, and any other brace is text.

``{question}`` and ``{prompt}`` stand for the record's question, whichever columns that is from. In
a template that the user wrote, a column of that very name comes first. ``{lettered_options}`` is a
multiple-choice question's options, one to a line.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row, is_blank
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.bad_rows import RowError
from pytest_batchgpu.workload.multiple_choice import lettered
from pytest_batchgpu.workload.record import Record

_BRACES = re.compile(r"\{\{(?P<literal>\w[\w .-]*)\}\}|\{(?P<name>[^{}\n]+)\}")
_NAME = re.compile(r"\w[\w .-]*")
"""Text like this in braces must name a column, so that a misspelt name is not sent as text."""
_QUESTION = ("question", "prompt")
_OPTIONS = "lettered_options"


@dataclass(frozen=True)
class Template:
    text: str = "{question}"
    is_users: bool = False

    def render(self, record: Record) -> str:
        """Fill it in. That takes one pass, so braces in a record stay text."""
        if self.text == "{question}" and not self.is_users:
            return record.question
        filled: list[str] = []

        def fill(braces: re.Match[str]) -> str:
            if braces["literal"]:
                return f"{{{braces['literal']}}}"
            if (text := self._value_of(braces["name"].strip(), record)) is None:
                return braces[0]
            filled.append(text)
            return text

        prompt = _BRACES.sub(fill, self.text)
        if filled and not "".join(filled).strip():
            raise RowError(record.where, "every column in prompt.template is empty. Fill one in.")
        return prompt

    def columns_for(self, record: Record) -> list[str]:
        """List the columns that go into a record's prompt, as its dataset spells them."""
        known = _columns_of(record)
        used: list[str] = []
        for name in self._names:
            if self._means_the_question(name, record):
                used += record.roles.prompt
            elif name == _OPTIONS:
                used += record.roles.options
            elif (column := known.name_of([name])) is not None:
                used.append(column)
        return list(dict.fromkeys(used))

    def check(self, record: Record, prompt_field: str | None) -> None:
        """Refuse one that leaves out the record or shows the gold answer, by the first record."""
        known = _columns_of(record)
        gold = record.roles.answer
        own = [name for name in self._names if not self._means_the_question(name, record)]
        for name in own:
            if gold and known.name_of([name]) == gold:
                raise InputError(
                    f"prompt.template uses {{{name}}}, which would show the model the gold answer."
                    f" If it is meant as text, write {{{{{name}}}}}."
                )
            if name in _QUESTION and prompt_field and not self._uses_the_question(record):
                raise InputError(
                    f"In prompt.template, {{{name}}} could be the column {name}, or"
                    f" data.prompt_field. Write {{{prompt_field}}}, or set data.prompt_field ="
                    f' "{name}".'
                )
        if gold in self.columns_for(record) and gold != known.name_of([prompt_field or ""]):
            raise InputError(
                f"The column {gold} is both the prompt and the gold answer. Name the prompt's own"
                " column in data.prompt_field."
            )
        if not any(_NAME.fullmatch(name) or known.name_of([name]) for name in self._names):
            raise InputError(
                "prompt.template leaves out the record. Put {question} in it, in single braces."
            )

    @property
    def own_names(self) -> list[str]:
        """The columns that it names, if it does not rely on one being the question."""
        return [] if set(self._names) & set(_QUESTION) else self._names

    @property
    def is_bare(self) -> bool:
        """Whether it has nothing but columns, each perhaps after its name."""
        return not re.sub(r"(?m)^(.*: )?\{.*\}$", "", self.text).strip()

    @property
    def shows_options(self) -> bool:
        return _OPTIONS in self._names

    @cached_property
    def _names(self) -> list[str]:
        return _names_in(self.text)

    def _uses_the_question(self, record: Record) -> bool:
        return record.roles.prompt[0] in self.columns_for(record)

    def _means_the_question(self, name: str, record: Record) -> bool:
        if name not in _QUESTION:
            return False
        column = _columns_of(record).name_of([name]) if self.is_users else None
        return column is None or column in (*record.roles.prompt, record.roles.answer)

    def _value_of(self, name: str, record: Record) -> str | None:
        """Return what goes in the place of a name in braces, or None if those are text."""
        row = record.row
        if self._means_the_question(name, record):
            if len(record.roles.prompt) < 2:
                return record.question
            placed = {row.name_of([each]) for each in self._names}
            return joined(row, (each for each in record.roles.prompt if each not in placed))
        if name == _OPTIONS and record.roles.options:
            return lettered(record)
        value = row.get(name)
        if isinstance(value, str | bytes):
            return text_in_cell(value, record.where)
        if not is_blank(value):
            return str(value)
        optional = () if record.roles.is_by_template else record.roles.prompt[1:]
        if _columns_of(record).name_of([name]) in optional:
            return ""
        if _columns_of(record).name_of([name]):
            raise RowError(record.where, f"prompt.template uses {{{name}}}, which is null here.")
        if _NAME.fullmatch(name):
            others = [
                each for each in record.fields if each not in ("question", record.roles.answer)
            ]
            raise RowError(
                record.where,
                f"prompt.template uses {{{name}}}, which this record lacks. Use one of:"
                f" {abbreviate(['question', *others], 12)}. If it is meant as text, write"
                f" {{{{{name}}}}}.",
            )
        return None


def columns_named(text: str, record: Record) -> list[str]:
    """List the record's columns that a text has in braces. The gold answer is never one."""
    return [column for name in _names_in(text) if (column := _column_called(name, record))]


def with_columns(text: str, record: Record) -> str:
    """Fill in a system message. Only the names of columns count, and any other brace is text."""

    def fill(braces: re.Match[str]) -> str:
        if (
            column := _column_called((braces["name"] or braces["literal"]).strip(), record)
        ) is None:
            return braces[0]
        return f"{{{braces['literal']}}}" if braces["literal"] else joined(record.row, [column])

    return _BRACES.sub(fill, text)


def _names_in(text: str) -> list[str]:
    return [braces["name"].strip() for braces in _BRACES.finditer(text) if braces["name"]]


def _column_called(name: str, record: Record) -> str | None:
    column = _columns_of(record).name_of([name])
    return None if column == record.roles.answer else column


def joined(row: Row, names: Iterable[str]) -> str:
    """Return the text of those columns that are filled in, with blank lines between."""
    values = map(row.get, names)
    return "\n\n".join(text_in_cell(each, row.where) for each in values if not is_blank(each))


def text_in_cell(value: object, where: str) -> str:
    """Return a text as it is, and anything else as JSON. Some writers save text as bytes."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise RowError(where, "a cell for the prompt holds bytes that are not UTF-8.") from None
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()


def _columns_of(record: Record) -> Row:
    return Row(record.where, dict.fromkeys(record.roles.columns) | record.fields)
