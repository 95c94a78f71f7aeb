"""Finds a table's header and delimiter among its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.text import one_line

_DELIMITERS = ",;\t|"
_OPENS_A_QUOTE = re.compile(r'(^|[,;\t|]) *"')
_BREAK_IN_A_CELL = re.compile(r"[\r\n]+(?=[^\r\n])")
"""A workbook's row is one line, whatever its cells hold."""
_USUAL_COLUMNS = {"answer", "custom_id", "id", "label", "prompt", "question", "text"}


class NoHeader(InputError):
    """The file is neither JSON nor a table with one of the wanted columns."""


class Header(NamedTuple):
    number: int
    """Its line. A table without a header has the one before its first, and numbers for names."""
    delimiter: str
    names: list[str]
    width: int
    """Its cells, with any empty ones after the last name."""
    spaced: bool
    """A space follows each delimiter."""


def find_header(path: Path, head: dict[int, str], columns: Collection[str]) -> Header:
    """Return the line that has one of ``columns``, with nothing but titles above it."""
    head = {number: _BREAK_IN_A_CELL.sub(" ", line) for number, line in head.items()}
    columns = columns or _likely_names(head)
    if by_number := _columns_by_number(head, columns):
        return by_number
    wanted = {column.lower() for column in columns}
    lines = dict(_outside_quotes(head))
    found = list(_possible_headers(path, lines, wanted))
    under_titles = [
        each
        for each in found
        if not any(_is_a_row(lines[n], each, wanted) for n in lines if n < each.number)
    ]
    if not under_titles:
        raise _no_header(path, head, columns, found)
    under_titles = [each for each in under_titles if _has_rows(each, lines)] or under_titles
    # A title can hold a column's name too: "Input, 3 May".
    known = wanted | _USUAL_COLUMNS
    header = max(under_titles, key=lambda each: len(known & {n.lower() for n in each.names}))
    if len(header.names) == 1 and (wider := [e for e in under_titles if len(e.names) > 1]):
        raise InputError(
            f"{path}, line {header.number}: this could be the header, and so could line"
            f" {wider[0].number}. Remove the first if it is a title, or else quote the second."
        )
    for name, times in Counter(name.lower() for name in header.names).items():
        if times > 1:
            raise InputError(
                f"{path}, line {header.number}: two columns are named {name}. Rename one."
            )
    return header


def unnamed(place: int) -> str:
    """Return pandas' name for a column that has none."""
    return f"Unnamed: {place}"


def _likely_names(head: dict[int, str]) -> list[str]:
    """Return the cells of the first line that is as wide as most are."""

    def first_of_the_usual_width(delimiter: str) -> tuple[int, list[str]]:
        rows = list(filter(any, csv.reader(head.values(), delimiter=delimiter)))
        [(width, count)] = Counter(map(len, rows)).most_common(1) or [(0, 0)]
        named = ([*filter(None, map(str.strip, row))] for row in rows if len(row) == width)
        first = next((row for row in named if 2 * len(row) > width), [""])
        return (count if width > 1 and 2 * count > len(rows) else 0), first

    # Prose is full of commas, so they lose a tie.
    return max(map(first_of_the_usual_width, "\t;|,"), key=lambda each: each[0])[1]


def _no_header(
    path: Path, head: dict[int, str], columns: Collection[str], lower_down: list[Header]
) -> NoHeader:
    number, line = next(iter(head.items()))
    if "\0" in line.strip("\0"):
        return NoHeader(
            f"{path} is not text, or is UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    message = (
        f"{path}, line {number}: {one_line(line, 80)!r} starts neither JSON objects nor a table"
        f" with a column named {' or '.join(columns)}."
    )
    if lower_down:
        message += f" If line {lower_down[0].number} is the header, it has to come first."
    return NoHeader(message)


def _outside_quotes(head: dict[int, str]) -> Iterator[tuple[int, str]]:
    """Yield the lines that do not continue a quoted cell."""
    inside = False
    for number, line in head.items():
        if not inside:
            yield number, line
        if line.count('"') % 2 and (inside or _OPENS_A_QUOTE.search(line)):
            inside = not inside


def _columns_by_number(head: dict[int, str], columns: Collection[str]) -> Header | None:
    """Take a table to have no header if its column is asked for by number, and has no such name."""
    wanted, *others = columns
    if others or not (wanted.isascii() and wanted.isdigit()):
        return None
    lines = [line for line in head.values() if line.strip()]

    def widths(delimiter: str) -> list[int]:
        counted = list(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
        return counted[:-1] or counted  # The last row may go on past these lines.

    # Prose is full of commas, so they come last.
    splitting = [each for each in "\t;|," if widths(each)[0] > 1]
    steady = [each for each in splitting if len(set(widths(each))) == 1]
    delimiter = next(iter(steady or [each for each in splitting if each in "\t,"]), ",")
    first = [cell.strip().lower() for cell in next(csv.reader(lines, delimiter=delimiter))]
    prompt = first[int(wanted)] if int(wanted) < len(first) else ""
    if not prompt or prompt.isdigit() or _USUAL_COLUMNS.intersection(first):
        return None
    names = list(map(str, range(len(first))))
    rows = csv.reader(lines, delimiter=delimiter)
    spaced = any(cell.startswith(' "') for row in rows for cell in row[1:])
    return Header(min(head) - 1, delimiter, names, len(names), spaced)


def _is_a_row(line: str, header: Header, wanted: set[str]) -> bool:
    """Whether a line above ``header`` belongs to a table of its shape, and so is no title."""
    cells = _cells(line, header.delimiter)
    names = _without_empty_ends(cells)
    is_prose = f"{header.delimiter} " in line and '"' not in line and not header.spaced
    if len(header.names) == 1:
        return bool(names)
    if is_prose or not len(header.names) <= len(cells) or len(names) < 2:
        return False
    is_a_header = not wanted.isdisjoint(map(str.lower, names))
    return is_a_header or (len(names) >= len(header.names) and all(names[1:]))


def _has_rows(header: Header, lines: dict[int, str]) -> bool:
    """Whether the next line has columns too, if ``header`` has several. Else it may be prose."""
    below = next((line for n, line in lines.items() if n > header.number and line.strip()), "")
    opens_a_cell = below.count('"') % 2
    return len(header.names) == 1 or header.delimiter in below or bool(opens_a_cell)


def _possible_headers(path: Path, lines: dict[int, str], wanted: set[str]) -> Iterator[Header]:
    # A header of one column shows no delimiter, so that goes by the file's name.
    usual = "\t" if ".tsv" in path.name.lower() else ","
    for number, line in lines.items():
        for delimiter in sorted(_DELIMITERS, key=lambda d: (-line.count(d), d != usual)):
            cells = _cells(line, delimiter)
            if wanted.intersection(map(str.lower, cells)):
                names = _without_empty_ends(cells)
                if names.count("") > 1:
                    names = [name or unnamed(place) for place, name in enumerate(names)]
                yield Header(number, delimiter, names, len(cells), _is_spaced(line, delimiter))
                break


def _is_spaced(line: str, delimiter: str) -> bool:
    _, *rest = re.sub(r'"[^"]*"', "quoted", line).rstrip().split(delimiter)
    named = list(filter(None, rest))
    return bool(named) and all(cell.startswith(" ") for cell in named)


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _without_empty_ends(cells: list[str]) -> list[str]:
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]
