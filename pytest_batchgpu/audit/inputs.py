"""Reads what an audit needs from a job's input: its ids, its requests and its columns."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_batchgpu.audit.answers import value_at
from pytest_batchgpu.audit.outputs import ID_FIELDS
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.cells import unescaped
from pytest_batchgpu.files.folders import input_files_in, refuse_unknown_formats
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.lines import read_lines
from pytest_batchgpu.files.row import Row, as_id, is_blank
from pytest_batchgpu.files.rows import read_rows
from pytest_batchgpu.files.spool import Spool
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.dataset import PROMPT_FIELDS

ROW_TEXT = "row_text"
"""Stands for the prompt of a row that is no request. No route reads this field."""


class InputRows:
    """The input's rows, on disk, by their ids."""

    def __init__(self) -> None:
        self._rows: Spool[tuple[str, dict[str, Any], str | None]] = Spool()
        self._places: dict[str, int] = {}
        self._latest: tuple[str, Row, str | None] | None = None

    def __contains__(self, id_: str) -> bool:
        return id_ in self._places

    def add(self, id_: str, row: Row, id_field: str | None) -> None:
        self._places[id_] = len(self._rows)
        self._rows.append((row.where, row.fields, id_field))

    def row(self, id_: str) -> Row:
        """A record that is not known has an empty row."""
        return self._find(id_)[0]

    def request(self, id_: str) -> Body:
        """Return a record's request, or else its text. An empty one asks for nothing."""
        row, id_field = self._find(id_)
        if isinstance(body := row.nested("body"), dict):
            return body
        text = "\n".join(str(value) for name, value in row.fields.items() if name != id_field)
        return {ROW_TEXT: text} if id_ in self else {}

    def close(self) -> None:
        self._rows.close()

    def _find(self, id_: str) -> tuple[Row, str | None]:
        if self._latest is None or self._latest[0] != id_:
            where, fields, id_field = (
                self._rows[self._places[id_]] if id_ in self else ("", {}, None)
            )
            self._latest = id_, Row(where, fields), id_field
        return self._latest[1:]


class Inputs:
    """Without an id field, a record's id is its position, or ``FILE:POSITION`` in a folder."""

    def __init__(self, source: Path, id_field: str | None, rows: InputRows) -> None:
        """Each row is added to ``rows``."""
        self.source = source
        self.ids: dict[Path, list[str]] = {}
        self.columns: set[str] = set()
        """In lower case."""
        self.filled: set[str] = set()
        """The columns that some row has filled in. An empty one may be there for the answers."""
        self.prompt_field: str | None = None
        """For an input without ids: the column by which an output's row can be recognised."""
        self._names = (*filter(None, [id_field]), *ID_FIELDS)
        for file in _files_of(source):
            prefix = f"{file.relative_to(source)}:" if source.is_dir() else ""
            self.ids[file] = []
            for position, (row, own) in enumerate(self._own_ids(file)):
                id_ = f"{prefix}{position}" if own is None else own
                if id_ in rows:
                    raise InputError(
                        f"{row.where}: the id {one_line(id_)!r} is repeated. Give each its own."
                    )
                rows.add(id_, row, row.name_of(self._names))
                self.ids[file].append(id_)
        if not any(self.ids.values()):
            raise InputError(
                f"{source} holds no records, so there is nothing to audit. Check the path."
            )

    def values_of(self, field: str) -> Iterator[tuple[str, object]]:
        """Yield each record's id, and its value in a field."""
        for file, ids in self.ids.items():
            yield from zip(ids, (value_at(row, field) for row in self._rows(file)), strict=True)

    def id_by_prompt(self, field: str) -> Callable[[Row], str | None]:
        """Return a function that gives a row the id of the next record with the same prompt."""
        waiting: dict[int, str] = {}
        repeats: defaultdict[int, deque[str]] = defaultdict(deque)
        for id_, prompt in self.values_of(field):
            if waiting.setdefault(key := _key(prompt), id_) != id_:
                repeats[key].append(id_)

        def id_of(row: Row) -> str | None:
            key = _key(prompt := row.get(field))
            if is_blank(prompt) and key not in waiting:
                return None
            id_ = waiting.get(key, one_line(str(prompt), 60))
            if repeats.get(key):
                waiting[key] = repeats[key].popleft()
            return id_

        return id_of

    def _rows(self, file: Path) -> Iterator[Row]:
        return read_rows(file, (*self._names, *PROMPT_FIELDS))

    def _note_columns(self, row: Row) -> set[str]:
        """Return the columns that the row has filled in."""
        filled = {name for name, value in row.fields.items() if not is_blank(value)}
        self.columns.update(name.strip().lower() for name in row.fields)
        self.filled.update(name.strip().lower() for name in filled)
        return filled

    def _own_ids(self, file: Path) -> Iterator[tuple[Row, str | None]]:
        field: str | None = None
        known_filled: set[str] = set()  # As the file spells them.
        try:
            for position, row in enumerate(self._rows(file)):
                if not position and not (field := row.name_of(self._names)):
                    self.prompt_field = row.name_of(PROMPT_FIELDS) or _longest(row)
                id_ = as_id(row.fields.get(field) or row.get(field)) if field else None
                if field and id_ is None:
                    raise InputError(
                        f"{row.where}: the id field {field!r} is missing or empty. Fill it in."
                    )
                if not known_filled.issuperset(row.fields):
                    known_filled |= self._note_columns(row)
                yield row, id_
        except NoHeader:  # SageMaker's CSV has none.
            yield from ((Row(str(file), {}), None) for line in read_lines(file) if line.strip())


def _files_of(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = [file for file in input_files_in(source) if file.suffix != ".out"]
    refuse_unknown_formats(source, files)
    return files


def _longest(row: Row) -> str | None:
    return max(row.fields, key=lambda name: len(str(row.fields[name])), default=None)


def _key(prompt: object) -> int:
    return hash("" if is_blank(prompt) else " ".join(unescaped(str(prompt)).split()))
