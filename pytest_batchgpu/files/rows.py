"""Rows of named fields from JSONL, JSON, CSV, Parquet, SQLite and Excel files."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.database import read_database
from pytest_batchgpu.files.delimited import read_delimited
from pytest_batchgpu.files.lines import join_lines, peek, read_lines
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.files.row import Broken, Row
from pytest_batchgpu.files.workbook import read_workbook

MAX_DOCUMENT = 256 * 2**20
"""Characters in a file that is one JSON document, and so must be held whole."""
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOKS}
_SNIFFED_LINES = 50

Form = Literal["parquet", "database", "workbook", "table", "document", "lines"]
OnTorn = Callable[[str], None]
Shortcut = Callable[[str, str], Row | None]
"""Makes a row from a line's place and its JSON, or returns None to have the line parsed whole."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path,
    columns: Collection[str],
    on_torn: OnTorn | None = None,
    preferred: Collection[str] = (),
    shortcut: Shortcut | None = None,
) -> Iterator[Row]:
    """Yield a file's rows. A table's header is a line with one of ``columns``, if any are given.

    A row that cannot be read is an error, unless ``on_torn`` is there to be told where it is.
    The ``preferred`` columns choose among a database's tables.
    """

    def broken(where: str, why: str) -> None:
        if on_torn is None:
            raise InputError(f"{where}: {why}. Correct or remove it.")
        on_torn(where)

    if _is_parquet(path):
        from pytest_batchgpu.files.parquet_reader import read_parquet  # pyarrow is slow to import.

        yield from read_parquet(path, broken)
        return
    if is_sqlite(path):
        yield from read_database(path, columns, preferred, broken)
        return
    if suffix_of(path) in WORKBOOKS:
        yield from read_workbook(path, columns, broken)
        return
    lines = read_lines(path, damaged_ok=on_torn is not None)
    start, head = _head(lines)
    text = itertools.chain(head, lines)
    match _form_of_text(path, head):
        case "table":
            yield from read_delimited(path, text, start, columns, broken)
        case "document":
            whole = join_lines(path, text, MAX_DOCUMENT)
            yield from _document(path, whole, start, columns, broken)
        case "lines":
            yield from _json_lines(str(path), text, start, broken, shortcut)


def form_of(path: Path) -> Form:
    if _is_parquet(path):
        return "parquet"
    if is_sqlite(path):
        return "database"
    if suffix_of(path) in WORKBOOKS:
        return "workbook"
    with contextlib.closing(read_lines(path)) as lines:
        return _form_of_text(path, _head(lines)[1])


def _head(lines: Iterator[str]) -> tuple[int, list[str]]:
    """Some lines from the first that is not blank, and that one's number."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            return number, peek(itertools.chain([line], lines), _SNIFFED_LINES)
    return 1, []


def _form_of_text(path: Path, head: list[str]) -> Form:
    if not head:
        return "lines"
    suffix = suffix_of(path)
    first, *others = starts = [line.strip() for line in head]
    if suffix in (".csv", ".tsv") or not any(line.startswith(("{", "[")) for line in starts):
        return "table"
    if first in ("{", "[") or (suffix == ".json" and first.startswith("{") and not any(others)):
        return "document"
    # JSON Lines may start with a stray list, or with "[INFO]" from a log.
    opens_a_list = first.startswith("[") and "{" in first
    return "document" if opens_a_list and not (first.endswith("]") and any(others)) else "lines"


def is_sqlite(path: Path) -> bool:
    return _starts_with(path, b"SQLite format 3\0")


def _is_parquet(path: Path) -> bool:
    return suffix_of(path) == ".parquet" or _starts_with(path, b"PAR1")


def _starts_with(path: Path, magic: bytes) -> bool:
    if path.is_file():  # Reading from a pipe would take its first bytes away.
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(len(magic)) == magic
    return False


def _json_lines(
    name: str, lines: Iterable[str], start: int, broken: Broken, shortcut: Shortcut | None
) -> Iterator[Row]:
    for number, line in enumerate(lines, start):
        line = line.lstrip("\ufeff")  # Files joined with cat keep their byte-order marks.
        if not line or line.isspace():
            continue
        where = f"{name}, line {number}"
        if shortcut and (row := shortcut(where, line)):
            yield row
            continue
        try:
            value = parse_json(line)
        except ValueError as error:
            broken(where, _explain(error)[1])
            continue
        if isinstance(value, dict):
            yield Row(where, value)
        else:
            broken(where, "not a JSON object")


def _document(
    path: Path, text: str, start: int, columns: Collection[str], broken: Broken
) -> Iterator[Row]:
    """One record, or a list of them: bare, or as the only list inside an object."""
    try:
        value = parse_json(text)
    except ValueError as error:
        line, why = _explain(error)
        broken(f"{path}, line {start - 1 + line}", why)
        return
    if isinstance(value, dict) and _holds_columns(value):
        raise InputError(
            f'{path} holds a table column by column. Save it with to_json(orient="records").'
        )
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list)]
        is_a_record = Row("", value).name_of(columns) or len(lists) != 1
        value = [value] if is_a_record else lists[0]
    for number, item in enumerate(value, 1):
        if isinstance(item, dict):
            yield Row(f"{path}, item {number}", item)
        else:
            broken(f"{path}, item {number}", "not a JSON object")


def _holds_columns(document: dict[str, object]) -> bool:
    """Whether it is a data frame as pandas saves one by default. That would pass for one row."""
    labels = [[*each] if isinstance(each, dict) else [] for each in document.values()]
    return bool(labels and labels[0]) and all(
        each == labels[0] and all(map(str.isdigit, each)) for each in labels
    )


def _explain(error: ValueError) -> tuple[int, str]:
    """Split the parser's message into the line of the text that it names, and the cause."""
    cause, _, place = str(error).partition(" at line ")
    return int(place.partition(" ")[0] or 1), f"not valid JSON ({cause})"
