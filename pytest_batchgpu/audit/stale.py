"""Tells whether a row that ``batchgpu run`` wrote answers an earlier version of its input."""

import contextlib

from pytest_batchgpu.files.cells import unescaped
from pytest_batchgpu.files.row import Row, is_blank
from pytest_batchgpu.workload.keys import ResultId, hash_of_a_line, key_of


def is_stale(id_: str, given: Row, written: Row, *, is_our_table: bool) -> bool:
    """A Batch line has a hash of its request, and a table has a copy of its input's columns."""
    name = written.fields.get("id")
    if isinstance(name, str) and (result := ResultId.parse(name)):
        is_a_line = isinstance(given.nested("body"), dict)
        return is_a_line and result.key != key_of(id_, hash_of_a_line(given))
    return is_our_table and any(
        _plain(value) != _plain(written.get(column))
        for column, value in given.fields.items()
        if type(value) in (str, int) and isinstance(written.get(column), str | int | float | None)
        if written.name_of([column]) and value != written.get(column)
    )


def _plain(cell: object) -> object:
    """Return a cell as any format or spreadsheet would keep it."""
    text = "" if is_blank(cell) else " ".join(unescaped(str(cell)).split()).casefold()
    with contextlib.suppress(ValueError):
        return repr(float(text))
    return text
