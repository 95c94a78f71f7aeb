"""CSV with commas, semicolons or tabs, and perhaps a title above the header, or no header."""

import collections
import contextlib
import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.header import Header, find_header, unnamed
from pytest_batchgpu.files.lines import MAX_LINE, peek, read_lines
from pytest_batchgpu.files.row import Broken, Row

_TITLE_LINES = 20
_OFTEN_UNQUOTED = "\t|"
"""Databases and shell tools write these delimiters with no quoting, so a quote may be text."""

_Parsed = tuple[list[str], list[str] | csv.Error]
"""The lines of one row, and its cells."""


def read_delimited(
    path: Path, lines: Iterator[str], start: int, columns: Collection[str], broken: Broken
) -> Iterator[Row]:
    """Yield each row. ``lines`` begin at line ``start``."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = dict(enumerate(peek(lines, _TITLE_LINES), start))
    header = find_header(path, head, columns)
    below = itertools.chain((text for n, text in head.items() if n > header.number), lines)
    width = len(header.names)
    next_line = header.number + 1
    for own_lines, cells in _parse(path, below, header, quoted=not _has_no_quoting(path, header)):
        where = f"{path}, line {next_line}"
        next_line += len(own_lines)
        if isinstance(cells, csv.Error):
            broken(where, f"not valid CSV ({cells})")
        elif _could_be_several_rows(own_lines, header):
            raise InputError(
                f"{where}: a quote here is closed on line {next_line - 1}, and each line between"
                " could be a row of its own. Save the file with commas, or as JSON Lines."
            )
        elif _is_empty(cells, own_lines):
            continue
        elif len(cells) < width or any(cells[header.width :]):
            above = "a header" if header.number >= start else "a first row"
            broken(where, f"{len(cells)} fields under {above} of {width}")
        else:
            yield Row(where, _fields(cells, own_lines[0], header), header.delimiter)


def header_of(path: Path, columns: Collection[str]) -> Header:
    with contextlib.closing(read_lines(path)) as lines:
        head = peek(filter(str.strip, lines), _TITLE_LINES)
    return find_header(path, dict(enumerate(head, 1)), columns)


def _parse(path: Path, lines: Iterable[str], header: Header, *, quoted: bool) -> Iterator[_Parsed]:
    own_lines: list[str] = []
    size = 0

    def counted(line: str) -> str:
        """Count a line towards its row's size. In quotes, a row can span many lines."""
        nonlocal size
        size += len(line)
        if size > MAX_LINE:
            raise InputError(
                f"{path}, line {header.number + reader.line_num - len(own_lines) + 1}: this row is"
                f" longer than the limit of {MAX_LINE:,} characters. Look for a quote that is not"
                " closed."
            )
        own_lines.append(line)
        return line

    reader = csv.reader(
        map(counted, lines),
        delimiter=header.delimiter,
        strict=True,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    while True:
        own_lines = []
        size = 0
        try:
            yield own_lines, next(reader)
        except csv.Error as error:
            yield own_lines, error
        except StopIteration:
            return


def _has_no_quoting(path: Path, header: Header) -> bool:
    """Whether each line is a whole row, and some quote makes sense only as text."""
    if header.delimiter not in _OFTEN_UNQUOTED or not path.is_file():  # A pipe is read only once.
        return False

    def below() -> Iterator[str]:
        return itertools.islice(read_lines(path, damaged_ok=True), header.number, None)

    if not all(_is_a_whole_row(line, header) for line in below()):
        return False
    try:
        collections.deque(csv.reader(below(), delimiter=header.delimiter, strict=True), maxlen=0)
    except csv.Error:
        # A file that ends inside a quote, and with no line feed, was cut short.
        return collections.deque(below(), maxlen=1)[0].endswith("\n")
    return False


def _could_be_several_rows(lines: list[str], header: Header) -> bool:
    if len(lines) < 2 or header.delimiter not in _OFTEN_UNQUOTED:
        return False
    return all(_is_a_whole_row(line, header) for line in lines)


def _is_a_whole_row(line: str, header: Header) -> bool:
    return line.isspace() or len(header.names) <= line.count(header.delimiter) + 1 <= header.width


def _is_empty(cells: list[str], lines: list[str]) -> bool:
    """Spreadsheets add rows of nothing. But "" is how the one empty cell of a row is written."""
    return not any(map(str.strip, cells)) and not (len(cells) == 1 and '"' in lines[0])


def _fields(cells: list[str], first_line: str, header: Header) -> dict[str, str]:
    if header.spaced and not first_line.lstrip(" ").startswith('"'):
        # Only a space after a delimiter is padding.
        cells[0] = first_line[: len(first_line) - len(first_line.lstrip(" "))] + cells[0]
    fields = dict(zip(header.names, cells, strict=False))
    for place in range(len(header.names), len(cells)):
        if cells[place]:
            fields[unnamed(place)] = cells[place]
    return fields
