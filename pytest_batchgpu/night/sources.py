"""Turns a job's input into requests: as an OpenAI Batch file has them, or as a stage would."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.row import Row, as_id
from pytest_batchgpu.files.rows import read_rows
from pytest_batchgpu.night.recipe import Recipe
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import LIMIT_FIELDS, question_in, token_limit
from pytest_batchgpu.routes.table import route_at, route_of, without_url
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.bad_rows import BadRow, RowError
from pytest_batchgpu.workload.dataset import FIRST_ROWS, Dataset
from pytest_batchgpu.workload.keys import hash_of_a_line, hash_of_a_request
from pytest_batchgpu.workload.prompting import first_gold_in, make_prompter, template_of
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.record import Record

_FORMAT = (
    "In OpenAI Batch format, a request needs a custom_id and a body:"
    ' {"custom_id": "1", "body": {"messages": [...]}}.'
)


class Sendable(NamedTuple):
    row: Row
    id: str
    path: str
    body: Body
    hash: int
    """Of what the row itself decides in its request."""
    record: Record | None = None


@dataclass(frozen=True)
class Lines:
    """The lines of a Batch file, as they are."""

    has_ids: ClassVar[bool] = True
    recipe: ClassVar[Recipe] = Recipe()
    name: Path
    least_limit: int = 0
    """A line with a lower limit on tokens gets this one."""

    @property
    def files(self) -> list[Path]:
        return [self.name]

    def __iter__(self) -> Iterator[Sendable | BadRow]:
        for row in self._rows():
            id_ = as_id(row.get("custom_id"))
            body = row.nested("body")
            if id_ is None or not isinstance(body, dict):
                yield BadRow(row, id_, f"this is not a request. {_FORMAT}")
            elif 0 < (token_limit(body) or 0) < self.least_limit:
                raised = {name: self.least_limit for name in LIMIT_FIELDS if body.get(name)}
                yield _as_it_is(row, id_, body | raised)
            else:
                yield _as_it_is(row, id_, body)

    def _rows(self) -> Iterator[Row]:
        try:
            yield from read_rows(self.name, ["custom_id"])
        except NoHeader as error:
            raise InputError(f"{error} {_FORMAT}") from None


@dataclass(frozen=True)
class Built:
    """The requests that a stage makes of any dataset."""

    name: str
    dataset: Dataset
    prompter: Prompter
    first: Record | None
    has_ids: bool
    recipe: Recipe

    @classmethod
    def of(cls, name: str, settings: Settings, template: str | None = None) -> "Built":
        """Without a ``template``, take the one that a stage would choose."""
        dataset = Dataset(name, settings, is_input=True, any_route=True)
        first = dataset.first()
        has_columns = first is not None and first.body is None
        # A default dataset that no window pairs with this input says nothing about it.
        has_one = settings.dataset != Settings().dataset or settings.window is not None
        gold = functools.partial(first_gold_in, settings.dataset if has_one else name, settings)
        if first and has_columns:
            template = template or template_of(settings, first.roles, gold)
        else:
            template = "{question}"
        prompter = make_prompter(settings, template)
        if first and has_columns:
            prompter.template.check(first, settings.data.prompt_field)
        prompter = replace(prompter, keeps_model=True)
        has_ids = first is None or first.roles.is_batch or first.roles.id is not None
        recipe = Recipe.of(prompter, first)
        first = first if first and first.question else None
        return cls(name, dataset, prompter, first, has_ids, recipe)

    @property
    def files(self) -> list[Path]:
        return self.dataset.source.files

    @property
    def notes(self) -> list[str]:
        """Say which files are read, and how their requests are made."""
        notes = list(self.dataset.source.notes)
        if self.first:
            notes += self.prompter.describe(self.first)
            if added := self.prompter.defaults_for(self.first):
                notes.append(
                    f"As in a stage, requests get {' and '.join(added)} unless they or the settings"
                    " say otherwise."
                )
        return notes

    def __iter__(self) -> Iterator[Sendable | BadRow]:
        for item in self.dataset:
            yield item if isinstance(item, BadRow) else self._request_of(item)

    def _request_of(self, record: Record) -> Sendable | BadRow:
        row = record.row
        if record.roles.is_batch and row.get("url") and not route_at(row.get("url")):
            return _as_it_is(row, record.id, row.nested("body"))  # No stage can rehearse it.
        try:
            body = self.prompter.body(record)
        except RowError as error:
            return BadRow(row, record.id, error.reason)
        path = route_of(body).path
        hashed = hash_of_a_line(row) if record.roles.is_batch else hash_of_a_request(path, body)
        return Sendable(row, record.id, path, without_url(body), hashed, record)


Source = Lines | Built


def is_a_batch_file(path: Path) -> bool:
    """Whether one of its first rows has a request's ``body``. An empty file counts as one."""
    if not path.is_file():
        return False
    try:
        first = list(itertools.islice(read_rows(path, ["custom_id"]), FIRST_ROWS))
    except NoHeader:
        return False
    if any(isinstance(row.nested("body"), dict) for row in first):
        return True
    return all(row.fields.keys() <= {"custom_id", "method", "url"} for row in first)


def _as_it_is(row: Row, id_: str, body: Body) -> Sendable | BadRow:
    url = row.get("url")
    if route := route_at(url):
        path = route.path
    elif not url:
        path = route_of(without_url(body)).path
    elif isinstance(url, str) and url.startswith("/v1/") and ".." not in url:
        path = url
    else:
        return BadRow(row, id_, "the url must be a path such as /v1/chat/completions.")
    record = Record(id_, question_in(body), None, row.where, row.fields, body)
    return Sendable(row, id_, path, body, hash_of_a_line(row), record)
