"""Rows from an Excel or OpenDocument workbook. A sheet is read as its CSV would be."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.delimited import read_delimited
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.row import Broken, Row
from pytest_batchgpu.text import abbreviate


def read_workbook(path: Path, columns: Collection[str], broken: Broken) -> Iterator[Row]:
    """Yield the rows of the sheet that has one of ``columns``. With none, that is the longest."""
    tables: dict[str, Iterator[Row]] = {}
    refusal = NoHeader(f"{path} has no rows.")
    for sheet in sorted(_sheets_of(path), key=lambda each: each.height):
        rows = read_delimited(path, _lines_of(sheet), 1, columns, broken)
        try:
            tables[sheet.name] = itertools.chain(list(itertools.islice(rows, 1)), rows)
        except NoHeader as error:
            refusal = error
    if not tables:
        raise refusal
    if columns and len(tables) > 1:
        raise InputError(
            f"{path} has several sheets that could be meant: {abbreviate(list(tables))}. Hide the"
            " others, or save the right one as CSV."
        )
    yield from tables.popitem()[1]


def _sheets_of(path: Path) -> list[CalamineSheet]:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        shown = [each for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        return [sheet for each in shown if (sheet := book.get_sheet_by_name(each.name)).height]
    except CalamineError as error:
        raise InputError(
            f"{path} is not a workbook that can be read ({error}). Save it as CSV."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its name.") from None


def _lines_of(sheet: CalamineSheet) -> Iterator[str]:
    for cells in sheet.iter_rows():
        line = io.StringIO()
        # A workbook has no integers, and shows 7.0 as 7.
        shown = (int(c) if isinstance(c, float) and c.is_integer() else c for c in cells)
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(shown)
        yield line.getvalue() if any(cell != "" for cell in cells) else "\n"
