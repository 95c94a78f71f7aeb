"""Rows of named fields from JSONL, JSON, CSV and Parquet files."""

import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.delimited import read_delimited
from pytest_batchgpu.files.lines import read_lines, read_text

MAX_DEPTH = 100
"""Levels of nesting in one record."""
MAX_DOCUMENT = 256 * 2**20
"""Characters in a file that is one JSON document, and so must be held whole."""
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}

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
    damaged_ok = on_torn is not None
    if suffix == ".parquet" or _starts_with(path, b"PAR1"):
        yield from _parquet(path, broken)
        return
    lines = read_lines(path, damaged_ok=damaged_ok)
    head = list(itertools.islice(lines, 50))
    first = next((line.strip() for line in head if line.strip()), "")
    lines = itertools.chain(head, lines)
    if suffix in (".csv", ".tsv") or not any(line.lstrip()[:1] in ("{", "[") for line in head):
        for number, fields in read_delimited(path, lines, columns, broken):
            yield Row(f"{path}, line {number}", fields)
    elif first == "{" or (
        first.startswith("[")
        and (first == "[" or "{" in first)
        and not _is_one_of_many(first, head)
    ):
        yield from _document(path, broken)
    else:
        yield from _json_lines(path, lines, broken)


def parse_json(text: str) -> Any:
    """Parse JSON, with the NaN that Python writes too. Raises ValueError."""
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = json.loads(text)
            msgspec.json.encode(value)  # Refuses half a surrogate pair, which no file can hold.
    except RecursionError:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep") from None
    if text.count("{") + text.count("[") > MAX_DEPTH and _deeper_than(MAX_DEPTH, value):
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    return value


def _deeper_than(limit: int, value: object) -> bool:
    level = [value]
    for _ in range(limit + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True


def _is_one_of_many(first: str, head: list[str]) -> bool:
    return first.endswith("]") and sum(bool(line.strip()) for line in head) > 1


def _starts_with(path: Path, magic: bytes) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _json_lines(
    path: Path, lines: Iterable[str], broken: Callable[[str, str], None]
) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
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


def _document(path: Path, broken: Callable[[str, str], None]) -> Iterator[Row]:
    """A list of objects, bare or as the only list inside an object."""
    try:
        value = parse_json(read_text(path, MAX_DOCUMENT))
    except ValueError as error:
        line = getattr(error, "lineno", 1)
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


def _parquet(path: Path, broken: Callable[[str, str], None]) -> Iterator[Row]:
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
