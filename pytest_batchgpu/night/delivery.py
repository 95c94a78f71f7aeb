"""Turns a finished job's journal into its output, which appears whole or not at all.

It replaces only a file that this job wrote, and that is still as it was. To know that, it keeps
the file's hash in OUTPUT.written.
"""

import contextlib
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.errors import InputError, SaveError, saving
from pytest_batchgpu.files.appending import sync_folder
from pytest_batchgpu.files.atomic import replacing, write_atomically
from pytest_batchgpu.files.cells import Fields, as_text
from pytest_batchgpu.files.places import is_url, try_to_write, upload
from pytest_batchgpu.files.rows import form_of, read_rows
from pytest_batchgpu.files.tables import write_table
from pytest_batchgpu.night.columns import Columns
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.spec import JobSpec

_CHUNK_BYTES = 8 * 2**20


class Delivery:
    def __init__(self, spec: JobSpec, journal: Journal) -> None:
        self._spec = spec
        self._journal = journal
        self._output = spec.layout.output
        self._hashes = spec.layout.beside("written")
        self._is_the_journal = spec.journal_path == self._output

    def check(self) -> None:
        """Refuse at the start an output that could not be written at the end."""
        if self._is_the_journal:
            return
        if (found := self._hash_of_the_output()) and found not in self._written():
            if self._hashes.exists() or not self._matches_the_journal():
                raise InputError(self._not_ours())
            write_atomically(self._hashes, found)
        try_to_write(self._output)

    def deliver(self) -> None:
        if self._is_the_journal:
            return
        remote = is_url(self._output)
        path = self._spec.layout.beside("upload") if remote else self._output.resolve()
        with replacing(path) as file:
            self._write(file)
            file.flush()
            if (old := self._hash_of_the_output()) and old not in self._written():
                raise SaveError(self._not_ours())
            # Both count as ours, because a crash can come before or after the rename.
            write_atomically(self._hashes, f"{old or ''}\n{_hash_of(Path(file.name))}\n")
        sync_folder(path.parent)
        if remote:
            try:
                upload(path, self._output)
            finally:
                path.unlink()

    def _write(self, file: BinaryIO, rows: int | None = None) -> None:
        """Write the output, or only its first ``rows``."""
        if (columns := self._spec.columns) is None:
            with self._spec.journal_path.open("rb") as results:
                shutil.copyfileobj(results, file)
            return
        files = self._spec.batch.source.files
        originals = files if all(form_of(each) == "parquet" for each in files) else ()
        write_table(file, self._output, lambda: self._chunks(columns, rows), originals)

    def _chunks(self, columns: Columns, rows: int | None) -> Iterator[list[Fields]]:
        chunk: list[Fields] = []
        size = 0
        with self._journal.reading() as result_at:
            for row, entry in itertools.islice(self._spec.batch.with_rows(), rows):
                if not isinstance(entry, Entry):
                    chunk.append(columns.failed(row, entry.reason))
                elif result := result_at(entry.position):
                    chunk.append(columns.joined(row, entry, result))
                    size += len(result.response.body)
                size += _size_of(row.fields)
                if size > _CHUNK_BYTES:
                    yield chunk
                    chunk = []
                    size = 0
        if chunk:
            yield chunk

    def _matches_the_journal(self) -> bool:
        """Whether an output whose hash was not kept has just the rows that the journal gives."""

        def rows_of(path: Path) -> Iterator[str]:
            return (as_text(row.fields) for row in read_rows(path, ["output"]))

        with contextlib.suppress(InputError), tempfile.TemporaryDirectory() as folder:
            count = sum(1 for _ in rows_of(self._output))
            again = Path(folder, self._output.name)
            with again.open("wb") as file:
                self._write(file, count)
            ours = itertools.islice(rows_of(again), count)
            pairs = itertools.zip_longest(rows_of(self._output), ours)
            return count > 0 and all(found == wanted for found, wanted in pairs)
        return False

    def _hash_of_the_output(self) -> str | None:
        with saving(self._output):
            is_there = self._output.exists() and self._output.stat().st_size
            return _hash_of(self._output) if is_there else None

    def _written(self) -> list[str]:
        return self._hashes.read_text().split() if self._hashes.exists() else []

    def _not_ours(self) -> str:
        return (
            f"This job did not write {self._output}, or the file was edited since, so it is left as"
            " it is. Move it away and run the same command: saved answers are not asked again."
        )


def _hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def _size_of(value: object) -> int:
    """Return roughly the bytes that a value takes."""
    if isinstance(value, str | bytes):
        return len(value) + 64
    if isinstance(value, dict):
        return sum(map(_size_of, value.values())) + 64
    if isinstance(value, list) and value and not isinstance(value[0], float | int):
        return sum(map(_size_of, value))
    return 32 * len(value) if isinstance(value, list) else 32
