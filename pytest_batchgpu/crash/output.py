"""Reads a job's output, by the audit's readers or the user's, and tears it as a power cut would."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_batchgpu.audit.answers import AnswerRule
from pytest_batchgpu.audit.outputs import OutputReader, OutputRow, data_files
from pytest_batchgpu.errors import InputError, locate
from pytest_batchgpu.extensions import imported
from pytest_batchgpu.files.row import Row, is_blank
from pytest_batchgpu.files.rows import suffix_of
from pytest_batchgpu.settings.schema import Job
from pytest_batchgpu.text import abbreviate

UsersReader = Callable[[Path], Iterable[Any]]


class Unreadable(Exception):
    pass


class Contents(NamedTuple):
    rows: list[tuple[Path, OutputRow]]
    reader: OutputReader
    given: Mapping[str, Row]
    """The job's input rows, by id."""

    def rule_for(self, result: OutputRow) -> AnswerRule:
        """Return the rule by which cells that only repeat the row's input are no answer."""
        given = self.given.get(result.id, Row("", {}))
        copies = [
            name.strip().lower()
            for name, value in result.row.fields.items()
            if not is_blank(value) and str(value) == str(given.get(name))
        ]
        return replace(self.reader.rule, given=copies)


def users_reader(job: Job) -> UsersReader | None:
    if job.reader is None:
        return None
    try:
        function: UsersReader = imported(job.reader, Path(job.directory or "").absolute())
    except Exception as error:
        raise InputError(
            f"Cannot use job.reader = {job.reader}: {locate(error)}. Name a module:function that"
            " imports from the job's folder, takes the output's path, and yields its rows."
        ) from None
    return function


class JobOutput:
    def __init__(
        self, path: Path, job: Job, id_field: str | None, given: Mapping[str, Row]
    ) -> None:
        self.path = path
        self._given = given
        self._fields = id_field, job.answer_field
        self._users_reader = users_reader(job)

    def files(self) -> list[Path]:
        every = self.path.rglob("*") if self.path.is_dir() else self.path.parent.glob("output*")
        return sorted(file for file in every if file.is_file())

    def saved_ids(self) -> set[str]:
        with contextlib.suppress(Unreadable):
            return {row.id for _, row in self.read().rows if not row.failed}
        return set()

    def read(self) -> Contents:
        reader = OutputReader(*self._fields)
        try:
            rows = list(self._rows(reader))
        except InputError as error:
            raise Unreadable(str(error).replace(str(self.path.parent) + "/", "")) from None
        if not rows and (filled := [each.name for each in self.files() if each.stat().st_size]):
            ids = " or ".join(reader.id_fields)
            raise Unreadable(
                f"No row with a field named {ids} was found in {abbreviate(filled, 3)}."
                " Set job.id_field, or for another format, job.reader."
            )
        return Contents(rows, reader, self._given)

    def tear(self) -> None:
        """Append half a line. SIGKILL keeps the page cache, so it never tears one."""
        files = [file for file in data_files(self.path) if suffix_of(file) != ".parquet"]
        if newest := max(files, key=lambda file: file.stat().st_mtime_ns, default=None):
            content = newest.read_bytes()
            is_binary = content.startswith((b"PAR1", b"\x1f\x8b", b"SQLite"))
            if content.endswith(b"\n") and not is_binary:
                last = content.splitlines()[-1]
                with newest.open("ab") as file:
                    file.write(last[: len(last) // 2])

    def _rows(self, reader: OutputReader) -> Iterator[tuple[Path, OutputRow]]:
        if self._users_reader is None:
            yield from ((file, row) for file in data_files(self.path) for row in reader.read(file))
        elif self.files():
            try:
                rows = [_as_row(each) for each in self._users_reader(self.path)]
            except (Exception, SystemExit) as error:
                raise Unreadable(f"job.reader failed on it: {locate(error)}.") from None
            yield from ((self.path, row) for row in reader.results(self.path, rows))


def _as_row(item: object) -> Row:
    match item:
        case Mapping():
            return Row("", {str(name): value for name, value in item.items()})
        case (id_, answer):
            return Row("", {"id": id_, "answer": answer})
    raise TypeError(f"it gave {type(item).__name__}, not a dict or an (id, answer) pair")
