"""Turns a job's journal into its output, which appears whole or not at all."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.cells import Fields, as_text
from pytest_batchgpu.files.durable import replacing
from pytest_batchgpu.files.places import try_to_write
from pytest_batchgpu.files.rows import form_of, read_rows
from pytest_batchgpu.files.spool import Spool
from pytest_batchgpu.files.tables import write_table
from pytest_batchgpu.night.columns import Columns
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.owned import OwnedFile
from pytest_batchgpu.night.progress import TODO
from pytest_batchgpu.night.results import SavedResult
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.reader import decode_saved
from pytest_batchgpu.routes.requests import LIMIT_FIELDS, prompt_text

_CHUNK_BYTES = 4 * 2**20


class Delivery:
    """A local output in Batch format is the journal itself, which only has to be put in order."""

    def __init__(self, spec: JobSpec, journal: Journal) -> None:
        self._spec = spec
        self._journal = journal
        layout = spec.layout
        self._output = OwnedFile(layout.output, layout.beside("written"))
        self._partial = OwnedFile(layout.partial, layout.beside("written-in-part"))
        self._previous = layout.beside("previous")
        self._is_the_journal = spec.journal_path == layout.output

    def check(self) -> None:
        """Refuse at the start an output that could not be written at the end."""
        if self._is_the_journal:
            return
        if self._output.is_foreign:
            if self._output.hashes.exists() or not self._matches_the_journal():
                raise InputError(self._output.refusal)
            self._output.adopt()
        try_to_write(self._output.path)

    def keep_the_previous(self) -> None:
        """Copy an output that is about to lose rows. The copy stays until the job is finished."""
        if self._is_the_journal and not self._previous.exists():
            with self._output.path.open("rb") as old, replacing(self._previous) as copy:
                shutil.copyfileobj(old, copy)

    def deliver(self) -> Census:
        """Write the output of a finished job, and return the census of its answers."""
        census = Census(self._spec.read)
        if self._spec.columns is None:
            self._journal.put_in_order()
            for entry in self._spec.batch:
                self._saved(entry, census)
        if not self._is_the_journal:
            with self._output.replacing() as file:
                self._write(file, census)
        self._partial.remove()
        self._previous.unlink(missing_ok=True)
        return census

    def deliver_a_part(self) -> Path | None:
        """Write the rows that have a result, if there are any. Return where."""
        if self._is_the_journal or self._journal.is_new:
            self._partial.remove()
            return None
        with self._partial.replacing() as file:
            self._write(file)
        return self._partial.path

    def _write(self, file: BinaryIO, census: Census | None = None) -> None:
        if (columns := self._spec.columns) is None:
            with self._spec.journal_path.open("rb") as results:
                shutil.copyfileobj(results, file)
            return
        files = self._spec.batch.source.files
        is_copied = not self._journal.left and all(form_of(each) == "parquet" for each in files)
        with contextlib.closing(Spool[list[Fields]](self._spec.scratch)) as chunks:
            for chunk in self._chunks(columns, census):  # A writer goes through them twice.
                chunks.append(chunk)
            write_table(file, self._output.path, chunks.__iter__, files if is_copied else ())

    def _chunks(self, columns: Columns, census: Census | None) -> Iterator[list[Fields]]:
        chunk: list[Fields] = []
        size = 0
        for row, entry in self._spec.batch.with_rows():
            if not isinstance(entry, Entry):
                chunk.append(columns.failed(row, entry.reason))
            elif self._journal.states[entry.position] != TODO:
                result, answer = self._saved(entry, census)
                chunk.append(columns.joined(row, entry, result, answer))
                size += len(result.response.body)
            size += _size_of(row.fields)
            if chunk and size > _CHUNK_BYTES:
                yield chunk
                chunk = []
                size = 0
        if chunk:
            yield chunk

    def _saved(self, entry: Entry, census: Census | None) -> tuple[SavedResult, Answer]:
        result = self._journal.result_at(entry.position)
        if result.status != 200:
            return result, Answer()
        body = entry.body
        if self._journal.cut_off[entry.position]:  # The limit may have been raised since.
            limit = self._journal.id_of(entry.position, result).token_limit
            body = body | dict.fromkeys(LIMIT_FIELDS, limit)
        answer = decode_saved(Request(entry.path, body), result.reply)
        if census and not result.error:
            census.look_at(entry.id, body, prompt_text(body), answer.choices, result.model or None)
        return result, answer

    def _matches_the_journal(self) -> bool:
        """Whether an output whose hash was not kept has just the rows that the journal gives."""

        def rows_of(path: Path) -> Iterator[str]:
            return (as_text(row.fields) for row in read_rows(path, ["output"]))

        output = self._output.path
        with contextlib.suppress(InputError), tempfile.TemporaryDirectory() as folder:
            count = sum(1 for _ in rows_of(output))
            again = Path(folder, output.name)
            with again.open("wb") as file:
                self._write(file)
            pairs = itertools.zip_longest(rows_of(output), itertools.islice(rows_of(again), count))
            return count > 0 and all(found == wanted for found, wanted in pairs)
        return False


def _size_of(value: object) -> int:
    """Return roughly the bytes that a value takes."""
    if isinstance(value, str | bytes):
        return len(value) + 64
    if isinstance(value, dict):
        return sum(map(_size_of, value.values())) + 64
    if isinstance(value, list) and value and not isinstance(value[0], float | int):
        return sum(map(_size_of, value))
    return 32 * len(value) if isinstance(value, list) else 32
