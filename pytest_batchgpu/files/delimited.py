"""CSV with commas, semicolons or tabs, and perhaps a title above the header."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import MAX_LINE
from pytest_batchgpu.text import one_line

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20


class NoHeader(InputError):
    """The file is neither JSON nor a table with one of the wanted columns."""


def read_delimited(
    path: Path,
    lines: Iterator[str],
    columns: Collection[str],
    broken: Callable[[str, str], None],
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter, header = _find_header(path, head, columns)
    spaced = f"{delimiter} " in head[skipped - 1]
    rows = itertools.chain(head[skipped:], lines)
    reader = csv.reader(rows, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        number = skipped + reader.line_num + 1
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


def _find_header(
    path: Path, head: list[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    wanted = {column.lower() for column in columns}
    for number, line in enumerate(head, 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            while cells and not cells[-1]:
                cells.pop()
            names = Counter(cell.lower() for cell in cells)
            if not wanted & names.keys():
                continue
            if repeated := [name for name, times in names.items() if name and times > 1]:
                raise InputError(
                    f"{path}, line {number}: two columns are named {repeated[0]}. Rename one."
                )
            return number, delimiter, cells
    raise NoHeader(
        f"{path}, line 1: {one_line(head[0], 80)!r} starts neither JSON objects nor a table with"
        f" a column named {' or '.join(columns)}. Add such a header, or name the right field."
    )
