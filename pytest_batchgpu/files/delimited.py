"""CSV with commas, semicolons or tabs, and perhaps a title above the header."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import MAX_LINE, peek, read_lines
from pytest_batchgpu.text import one_line

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20


Broken = Callable[[str, str], None]
"""Is told where a row cannot be read, and why."""


class NoHeader(InputError):
    """The file is neither JSON nor a table with one of the wanted columns."""


class _Header(NamedTuple):
    number: int
    delimiter: str
    names: list[str]


def read_delimited(
    path: Path, lines: Iterator[str], start: int, columns: Collection[str], broken: Broken
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with the number of its first line. ``lines`` begin at line ``start``."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = dict(enumerate(peek(lines, _TITLE_LINES), start))
    skipped, delimiter, header = _find_header(path, head, columns)
    number = room = 0
    spaced = f"{delimiter} " in head[skipped]
    rows = itertools.chain((line for number, line in head.items() if number > skipped), lines)

    def within_limit(line: str) -> str:
        """Quotes let one row run over any number of lines."""
        nonlocal room
        if (room := room - len(line)) < 0:
            raise InputError(
                f"{path}, line {number}: this row is longer than the limit of {MAX_LINE:,}"
                " characters. Look for a quote that is not closed."
            )
        return line

    reader = csv.reader(
        map(within_limit, rows), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    while True:
        number, room = skipped + reader.line_num + 1, MAX_LINE
        try:
            cells = next(reader, None)
        except csv.Error as error:
            broken(f"{path}, line {number}", f"not valid CSV ({error})")
            continue
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        while len(cells) > len(header) and not cells[-1]:
            cells.pop()
        if len(cells) == len(header):
            yield number, dict(zip(header, cells, strict=True))
        else:
            broken(f"{path}, line {number}", f"{len(cells)} fields under a header of {len(header)}")


def delimiter_of(path: Path, columns: Collection[str]) -> str:
    with contextlib.closing(read_lines(path)) as lines:
        head = peek(filter(str.strip, lines), _TITLE_LINES)
    return _find_header(path, dict(enumerate(head, 1)), columns).delimiter


def _find_header(path: Path, head: dict[int, str], columns: Collection[str]) -> _Header:
    found = list(_possible_headers(head, {column.lower() for column in columns}))
    if not found:
        number, line = next(iter(head.items()))
        raise NoHeader(
            f"{path}, line {number}: {one_line(line, 80)!r} starts neither JSON objects nor a table"
            f" with a column named {' or '.join(columns)}."
        )
    header, *later = found
    if later and len(header.names) == 1 and len(later[0].names) > 1:
        between = range(header.number + 1, later[0].number)
        if not any(head[number].strip() for number in between):
            header = later[0]  # The first was a title of one word, such as "Input".
    for name, times in Counter(name.lower() for name in header.names).items():
        if name and times > 1:
            raise InputError(
                f"{path}, line {header.number}: two columns are named {name}. Rename one."
            )
    for number in range(min(head), header.number):
        cells = _cells(head[number], header.delimiter)
        if len(cells) == len(header.names) > 2 and all(cells):  # "Date,Monday" is still a title.
            raise InputError(
                f"{path}, line {number}: this looks like a record, but the header is below it, on"
                f" line {header.number}. Move the header up, or remove the line."
            )
    return header


def _possible_headers(head: dict[int, str], wanted: set[str]) -> Iterator[_Header]:
    for number, line in head.items():
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = _cells(line, delimiter)
            if wanted.intersection(map(str.lower, cells)):
                yield _Header(number, delimiter, cells)
                break


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
