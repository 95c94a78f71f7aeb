"""Rows of named fields from JSONL, JSON, CSV and Parquet files."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.delimited import Broken, read_delimited
from pytest_batchgpu.files.lines import join_lines, peek, read_lines
from pytest_batchgpu.files.nested import parse_json

MAX_DOCUMENT = 256 * 2**20
"""Characters in a file that is one JSON document, and so must be held whole."""
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_SNIFFED_LINES = 50

OnTorn = Callable[[str], None]


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    fields: dict[str, Any]

    def name_of(self, candidates: Iterable[str]) -> str | None:
        """The first of ``candidates`` that this row has, whatever its letter case."""
        for wanted in candidates:
            if wanted in self.fields:
                return wanted
            for name in self.fields:
                if name.strip().lower() == wanted.lower():
                    return name
        return None

    def get(self, *candidates: str) -> Any:
        name = self.name_of(candidates)
        return None if name is None else self.fields[name]

    def nested(self, name: str) -> Any:
        """A field that should hold an object. In a table, that is a cell of JSON."""
        value = self.get(name)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with contextlib.suppress(ValueError):
                return parse_json(value)
        return value


def as_id(value: object) -> str | None:
    """The same id for 7, 7.0 and "7"; None for what cannot be an id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value).strip() or None
    return None


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, columns: Collection[str], on_torn: OnTorn | None = None) -> Iterator[Row]:
    """Yield a file's rows. A table's header is the first line that has one of ``columns``.

    A row that cannot be read is an error, unless ``on_torn`` is there to be told where it is.
    """

    def broken(where: str, why: str) -> None:
        if on_torn is None:
            raise InputError(f"{where}: {why}. Correct or remove it.")
        on_torn(where)

    suffix = suffix_of(path)
    if suffix == ".parquet" or _starts_with(path, b"PAR1"):
        yield from _parquet(path, broken)
        return
    lines = read_lines(path, damaged_ok=on_torn is not None)
    start, first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if not first:
        return
    head = peek(itertools.chain([first], lines), _SNIFFED_LINES)
    text = itertools.chain(head, lines)
    if suffix in (".csv", ".tsv") or not any(line.lstrip()[:1] in ("{", "[") for line in head):
        for number, fields in read_delimited(path, text, start, columns, broken):
            yield Row(f"{path}, line {number}", fields)
    elif _is_one_document(head):
        yield from _document(path, join_lines(path, text, MAX_DOCUMENT), start, broken)
    else:
        yield from _json_lines(path, text, start, broken)


def _is_one_document(head: list[str]) -> bool:
    """As opposed to JSON Lines, whose first line may be a stray list or a "[INFO]" from a log."""
    first, *others = (line.strip() for line in head)
    if first in ("{", "["):
        return True
    return first.startswith("[") and "{" in first and not (first.endswith("]") and any(others))


def _starts_with(path: Path, magic: bytes) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _json_lines(path: Path, lines: Iterable[str], start: int, broken: Broken) -> Iterator[Row]:
    for number, line in enumerate(lines, start):
        line = line.lstrip("\ufeff")  # Files joined with cat keep their byte-order marks.
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            value = parse_json(line)
        except ValueError as error:
            broken(where, f"not valid JSON ({getattr(error, 'msg', error)})")
            continue
        if isinstance(value, dict):
            yield Row(where, value)
        else:
            broken(where, "not a JSON object")


def _document(path: Path, text: str, start: int, broken: Broken) -> Iterator[Row]:
    """A list of objects, bare or as the only list inside an object."""
    try:
        value = parse_json(text)
    except ValueError as error:
        line = start - 1 + getattr(error, "lineno", 1)
        broken(f"{path}, line {line}", f"not valid JSON ({getattr(error, 'msg', error)})")
        return
    if isinstance(value, Mapping):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else [value]
    for number, item in enumerate(value, 1):
        if isinstance(item, dict):
            yield Row(f"{path}, item {number}", item)
        else:
            broken(f"{path}, item {number}", "not a JSON object")


def _parquet(path: Path, broken: Broken) -> Iterator[Row]:
    import pyarrow.parquet

    if not path.is_file():
        raise InputError(f"Cannot read {path}: no such file. Check the path.")
    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            rows = (row for batch in table.iter_batches(4096) for row in batch.to_pylist())
            for number, fields in enumerate(rows, 1):
                yield Row(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        broken(str(path), f"not a whole Parquet file ({error})")
