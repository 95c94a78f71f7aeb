import datetime

import openpyxl
import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.rows import read_rows

ROWS = [
    ["Export of 3 May"],
    [],
    ["id", "text", "day"],
    [7, 'One, "two";\nthree', datetime.date(2027, 5, 3)],
    [],
    [8.5, "é", None],
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path / "d.xlsx")
    return path / "d.xlsx"


@pytest.mark.parametrize("columns", [["text"], []])
def test_the_sheet_with_the_columns_reads_as_its_csv(tmp_path, columns):
    file = workbook(tmp_path, notes=[["Read me"]], tickets=ROWS, hidden=ROWS * 2)
    rows = list(read_rows(file, columns))
    assert [row.fields for row in rows] == [
        {"id": "7", "text": 'One, "two";\nthree', "day": "2027-05-03"},
        {"id": "8.5", "text": "é", "day": ""},
    ]
    assert rows[1].where.endswith("line 6")


def test_two_such_sheets_and_a_damaged_file_are_refused(tmp_path):
    file = workbook(tmp_path, may=ROWS, june=ROWS)
    with pytest.raises(InputError, match="several sheets that could be meant: may, june"):
        list(read_rows(file, ["text"]))
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(InputError, match="not a workbook"):
        list(read_rows(file, ["text"]))
