"""All the saved progress of ``batchgpu run``: a file of results in OpenAI Batch format.

There is no separate checkpoint, so a crash cannot leave one that disagrees with the results.
Each row's ``id`` is ``<tag>_<digest>_<position>``. The tag says how the requests were made, and
the digest is that of the input, as far as it went when the row was written. An input row of which
no request can be made has the ``id`` ``<tag>_rejected_<number of the row>``.
"""

import contextlib
import functools
import os
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.errors import InputError, SaveError, saving
from pytest_batchgpu.files.appending import open_locked, sync_folder, write_all
from pytest_batchgpu.files.atomic import replacing
from pytest_batchgpu.files.lines import MAX_LINE
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.night.input import BatchInput, Entry
from pytest_batchgpu.night.results import (
    ROW_START,
    SavedResult,
    Totals,
    decode_result,
    rejection_line,
    result_line,
)
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.reader import decode_saved, read
from pytest_batchgpu.routes.requests import prompt_text

_ID = re.compile(r"(batchgpu\d)_([0-9a-f]{16})_(\d+)")
_REJECTION = re.compile(rb'\{"id":"batchgpu\d_rejected_')
TODO, DONE, FAILED = range(3)


class Origin(NamedTuple):
    """Where a saved answer is from. Either may be unknown."""

    asked: str | None
    """The model that the job asked."""
    named: str | None
    """The model that the reply named."""


def tag_in(path: Path) -> str | None:
    """Return the tag of a journal's first row, or None if the file is no journal."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        first = re.search(rb'(?m)^\0*\{"id":"(batchgpu\d)_', file.read(2**20))
        return first[1].decode() if first else None
    return None


class Journal:
    """Appends results to the file, and knows the state of each request.

    On opening, it reads every line, drops the torn ones, and refuses lines of another input. It
    keeps only each line's place in memory. Removing rows rewrites the file under a new name, which
    then replaces the old one.
    """

    def __init__(
        self, path: Path, batch: BatchInput, new_census: Callable[[], Census] = Census
    ) -> None:
        self._new_census = new_census
        self._name = path
        self._path = path.resolve()
        self._batch = batch
        self._length_at = functools.cache(batch.length_at)
        self._offsets = array("Q", [0]) * len(batch)
        self._lengths = array("I", [0]) * len(batch)
        self._size = 0
        self._census = new_census()
        self._restored = b""
        """The states at the start. The census lacks those answers until it is asked for."""
        self.latest: int | None = None
        """The position of the latest answer."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open_locked(self._path)
        except OSError as error:
            raise InputError(
                f"Cannot write to {path}: {error.strerror}. Pass another --output."
            ) from None
        try:
            self.dropped = self._recover()
            """How many torn or damaged lines were removed on opening."""
        except BaseException:
            os.close(self._file)
            raise

    @property
    def left(self) -> int:
        return self.row_count - self.totals.done - self.totals.failed

    @property
    def row_count(self) -> int:
        return self._batch.row_count

    @property
    def is_new(self) -> bool:
        return self.left == len(self.states)

    def write(self, entry: Entry, reply: Reply, answer: Answer, model: str) -> None:
        """Append a result. It survives a kill at once, and a power cut after ``sync``."""
        name = f"{self._batch.source.tag}_{self._batch.digest}_{entry.position}"
        line = result_line(name, entry.id, reply, answer.fault, model)
        self._append(line)
        self._keep(entry.position, len(line), failed=answer.fault is not None)
        self.totals.add(reply.status, answer, failed=answer.fault is not None)
        if answer.fault is None:
            self._look_at(entry, answer, model)

    def census(self) -> Census:
        """Return a census of every answer. Those from before this start are read again for it."""
        if DONE in self._restored:
            with self.reading() as result_at:
                for entry in self._batch:
                    if self._restored[entry.position] == DONE and (
                        row := result_at(entry.position)
                    ):
                        answer = decode_saved(entry.request, row.reply)
                        self._look_at(entry, answer, row.model or None)
            self._restored = b""
        return self._census

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int], SavedResult | None]]:
        """Give a function that returns the result at a position, if there is one."""
        with self._path.open("rb", buffering=0) as file:

            def result_at(position: int) -> SavedResult | None:
                if self.states[position] == TODO:
                    return None
                line = os.pread(file.fileno(), self._lengths[position], self._offsets[position])
                return decode_result(line)

            yield result_at

    def failures(self) -> set[int]:
        return {position for position, state in enumerate(self.states) if state == FAILED}

    def older_non_answers(self) -> set[int]:
        """Return the positions of rows that a version before 0.3 wrongly saved as done."""
        if not any(origin.asked is None for origin in self.origins):
            return set()
        found = set()
        with self.reading() as result_at:
            for entry in self._batch:
                result = result_at(entry.position)
                is_older = result and not (result.error or result.model)
                if result and is_older and read(entry.request, result.reply).fault:
                    found.add(entry.position)
        return found

    def saved_since(self, after: Collection[int | None]) -> set[int]:
        """Return the positions of the rows since the earliest of the answers in ``after``."""
        starts = [self._end_of(each) for each in after if each is None or self._is_done(each)]
        start = min(starts, default=0)
        saved = (position for position, state in enumerate(self.states) if state != TODO)
        return {position for position in saved if self._offsets[position] >= start}

    def withdraw(self, positions: Collection[int], to: Path | None = None) -> list[str]:
        """Remove rows so that they are done again, and keep them in ``to``. Return their ids."""
        ids = []
        if positions and to:
            with self._path.open("rb") as file, replacing(to) as moved:
                for offset in sorted(self._offsets[position] for position in positions):
                    file.seek(offset)
                    moved.write(line := file.readline())
                    ids.append(str(decode_result(line).custom_id))
        if positions:
            with saving(self._name):
                self._recover(without=positions)
            self.sync()
        return ids

    def sync(self) -> None:
        with saving(self._name):
            os.fsync(self._file)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._file)

    def _look_at(self, entry: Entry, answer: Answer, model: str | None) -> None:
        self._census.look_at(entry.id, entry.body, prompt_text(entry.body), answer.choices, model)

    def _is_done(self, position: int) -> bool:
        return position < len(self.states) and self.states[position] == DONE

    def _end_of(self, position: int | None) -> int:
        if position is None:
            return 0
        return self._offsets[position] + self._lengths[position]

    def _keep(self, position: int, length: int, *, failed: bool) -> None:
        self.states[position] = FAILED if failed else DONE
        self._offsets[position] = self._size
        self._lengths[position] = length
        self._size += length
        self.latest = self.latest if failed else position

    def _append(self, line: bytes) -> None:
        try:
            write_all(self._file, line)
        except OSError as failure:
            with contextlib.suppress(OSError):  # If this fails too, the next start drops the tail.
                os.ftruncate(self._file, self._size)
            raise SaveError.of(failure, self._name) from None

    def _recover(self, without: Collection[int] = ()) -> int:
        """Read the file, and remove what is not wanted. Return how many lines were damaged."""
        self.states = bytearray(len(self._batch))
        self.totals = Totals(failed=len(self._batch.rejected))
        self.origins: set[Origin] = set()
        self.latest = None
        self._size = last_kept = 0
        rejections = dict.fromkeys(self._rejections())
        unwanted: set[int] = set()
        damaged: list[bytes] = []
        for number, line in enumerate(self._lines()):
            size = self._size
            if line in rejections:
                del rejections[line]
                self._size += len(line)
            elif not _REJECTION.match(line):
                row = self._parse(line, number)
                position = self._batch.positions[str(row.custom_id)] if row else 0
                if row is None or self.states[position] != TODO:
                    damaged.append(line[:64] + line[-1:])
                elif position not in without:
                    self._restore(position, row, len(line))
            if self._size == size:
                unwanted.add(number)
            else:
                last_kept = number + 1
        if not self._size and not all(map(_could_be_ours, damaged)):
            raise self._not_ours(0)
        if any(number < last_kept for number in unwanted):
            self._rewrite(without=unwanted)
        elif unwanted:
            os.ftruncate(self._file, self._size)
        for line in rejections:
            self._append(line)
            self._size += len(line)
        self._restored = bytes(self.states)
        self._census = self._new_census()
        sync_folder(self._path.parent)
        return len(damaged)

    def _rejections(self) -> Iterator[bytes]:
        """Yield the lines for the input's bad rows. They follow from the input at every start."""
        for number, (id_, reason) in self._batch.rejected.items():
            yield rejection_line(f"{self._batch.source.tag}_rejected_{number}", id_, reason)

    def _restore(self, position: int, row: SavedResult, length: int) -> None:
        request = Request("", {"max_tokens": self._batch.token_limits[position]})
        answer = decode_saved(request, row.reply)
        self._keep(position, length, failed=bool(row.error))
        self.totals.add(row.response.status_code, answer, failed=bool(row.error))
        if not row.error:
            self.origins.add(Origin(row.model or None, answer.model))

    def _parse(self, line: bytes, number: int) -> SavedResult | None:
        """Return the line's result, or None if a crash tore it. Another program's line raises."""
        try:
            row = decode_result(line.decode())  # Its reply is not parsed, so check its bytes.
        except (ValueError, RecursionError):
            if _is_json(line):
                raise self._not_ours(number) from None
            return None
        if not (id_ := _ID.fullmatch(row.id)):
            raise self._not_ours(number)
        source = self._batch.source
        position = self._batch.positions.get(row.custom_id or "", -1)
        if id_[1] != source.tag or not int(id_[3]) == position < self._length_at(id_[2]):
            raise InputError(
                f"The input changed, or the settings that make its requests: {self._path} holds"
                f" progress on other requests than those now in {source.name}. Restore them, or"
                " pass a new --output. Rows may only be added at the input's end."
            )
        return row if line.endswith(b"\n") else None

    def _not_ours(self, number: int) -> InputError:
        return InputError(
            f"{self._path}, line {number + 1}: batchgpu run did not write this, so the file is left"
            " as it is. Pass a new --output."
        )

    def _lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b"")):
                if len(line) > MAX_LINE:
                    raise self._not_ours(number)
                yield line

    def _rewrite(self, without: Collection[int]) -> None:
        draft = self._path.with_name(f".{self._path.name}.draft")
        replacement = open_locked(draft)  # Locked before it takes the name.
        try:
            os.ftruncate(replacement, 0)
            os.fchmod(replacement, os.fstat(self._file).st_mode)
            for number, line in enumerate(self._lines()):
                if number not in without:
                    write_all(replacement, line)
            os.fsync(replacement)
            draft.replace(self._path)
            self._file, replacement = replacement, self._file
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        finally:
            os.close(replacement)


def _could_be_ours(damaged: bytes) -> bool:
    text = damaged.strip(b"\0\r\n ")
    cut_short = text.startswith(b"{") and not damaged.endswith(b"\n")
    return cut_short or text.startswith(ROW_START) or ROW_START.startswith(text)


def _is_json(line: bytes) -> bool:
    try:
        parse_json(line.decode("utf-8-sig"))
    except ValueError:
        return False
    return True
