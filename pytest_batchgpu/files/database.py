"""Rows from an SQLite database."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.row import Broken, Row
from pytest_batchgpu.text import abbreviate


def read_database(
    path: Path, columns: Collection[str], preferred: Collection[str], broken: Broken
) -> Iterator[Row]:
    """Yield the rows of the table that has one of ``columns``, and if possible of ``preferred``."""
    try:
        with _a_copy_of(path) as database:
            table = _choose_table(path, database, columns, preferred)
            found = database.execute('SELECT * FROM "{}"'.format(table.replace('"', '""')))
            names = [name for name, *_ in found.description]
            for number, values in enumerate(found, 1):
                yield Row(f"{path}, row {number}", dict(zip(names, values, strict=True)))
    except sqlite3.Error as error:
        broken(str(path), f"not a whole SQLite database ({error})")


@contextlib.contextmanager
def _a_copy_of(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a copy: after a crash, opening a database changes it, to replay or undo its log."""
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("", "-wal", "-journal"):
            with (
                contextlib.suppress(FileNotFoundError),
                path.with_name(path.name + suffix).open("rb") as source,
                Path(folder, f"copy{suffix}").open("wb") as copy,
            ):
                shutil.copyfileobj(source, copy)
        with contextlib.closing(sqlite3.connect(Path(folder, "copy"))) as database:
            yield database


def _choose_table(
    path: Path, database: sqlite3.Connection, columns: Collection[str], preferred: Collection[str]
) -> str:
    listed = database.execute(
        "SELECT t.name, lower(c.name) FROM sqlite_master t, pragma_table_info(t.name) c"
        " WHERE t.type = 'table'"
    ).fetchall()
    having, better = (
        {table for table, column in listed if column in map(str.lower, names)}
        for names in (columns, preferred)
    )
    tables = sorted(having & better or having if columns else {table for table, _ in listed})
    if not tables:
        raise NoHeader(f"{path} has no table with a column named {' or '.join(columns)}.")
    if len(tables) > 1:
        raise InputError(
            f"{path} has several tables that could be meant: {abbreviate(tables)}. Name a column"
            " that only the right one has as the answer's field, or export that table."
        )
    return str(tables[0])
