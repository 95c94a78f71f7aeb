"""All the saved answers of ``batchgpu run``: a file of results in OpenAI Batch format.

There is no separate checkpoint, so a crash cannot leave one that disagrees with the results. Each
line's ``id`` says what it answers: workload/keys.py has its form.
"""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from pytest_batchgpu.errors import InputError, SaveError, saving
from pytest_batchgpu.files.durable import open_locked, sync_folder, write_all
from pytest_batchgpu.night.input import BatchInput, Entry
from pytest_batchgpu.night.progress import FAILED, TODO, Progress
from pytest_batchgpu.night.recipe import AS_THEY_ARE
from pytest_batchgpu.night.results import (
    SavedResult,
    decode_result,
    line_of,
    rejection,
    result_of,
)
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.keys import TAG, ResultId
from pytest_batchgpu.workload.order import Positions

_ERRORS_TO_COUNT = 1000
_OURS = f'{{"id":"{TAG}_'.encode()


def first_id_in(path: Path) -> str | None:
    """Return the id of a journal's first row, or None if the file is no journal."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        first = re.search(rb'(?m)^\0*\{"id":"(batchgpu\d_\w*)', file.read(2**20))
        return first[1].decode() if first else None
    return None


def holds_lines_as_they_are(path: Path) -> bool:
    return (first_id_in(path) or "").startswith(("batchgpu1_", f"{TAG}_{AS_THEY_ARE}_"))


class Journal(Progress):
    """The one writer of the file. ``tidy`` has to come before the first ``write``.

    Results are appended. Removing rows writes the file anew under another name, which then replaces
    the old one.
    """

    def __init__(self, path: Path, batch: BatchInput) -> None:
        self._name = path
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            self._file = open_locked(path.resolve())
        except OSError as error:
            raise InputError(
                f"Cannot write to {path}: {error.strerror}. Pass another --output."
            ) from None
        try:
            super().__init__(path.resolve(), batch)
        except BaseException:
            os.close(self._file)
            raise
        self._size = os.fstat(self._file).st_size
        self._clock = max(self.saved_at)

    def now(self) -> int:
        """Return the time for a row or a check. It never repeats, and never goes back."""
        self._clock = max(self._clock + 1, time.time_ns() // 1000)
        return self._clock

    def tidy(self) -> None:
        """Remove the lines that are not kept, and add those for the input's bad rows."""
        wanted = dict.fromkeys(self._rejection_lines().values())
        there = [(offset, line) for offset, line in self.rejections if line in wanted]
        saved = self._saved()
        lengths = np.frombuffer(self.lengths, np.uint32)[saved]
        ends = np.frombuffer(self.offsets, np.int64)[saved] + lengths
        end = max([int(ends.max(initial=0)), *(offset + len(line) for offset, line in there)])
        kept_bytes = int(lengths.sum()) + sum(len(line) for line in {line for _, line in there})
        if self.older.count or kept_bytes < end:
            self._rewrite(self._as_saved(saved))
            return
        with saving(self._name):  # Only the end goes, which needs no room on the disk.
            os.ftruncate(self._file, end)
        self._size = end
        for _, line in there:
            del wanted[line]
        for line in wanted:
            self._append(line)
        sync_folder(self.path.parent)

    def write(
        self, entry: Entry, reply: Reply, answer: Answer, model: str, server: str | None = None
    ) -> None:
        """Append a result. It survives a kill at once, and a power cut after ``sync``."""
        position = entry.position
        batch = self.batch
        id_ = ResultId(self._recipe, batch.keys[position], batch.token_limits[position], self.now())
        row = result_of(str(id_), entry.id, reply, answer.fault, model, server)
        line = line_of(row)
        self.offsets[position] = self._size
        self.lengths[position] = len(line)
        self._append(line)
        self.keep(position, row, answer, id_)

    def line_at(self, position: int) -> bytes:
        return os.pread(self._file, self.lengths[position], self.offsets[position])

    def result_at(self, position: int) -> SavedResult:
        return decode_result(self.line_at(position))

    def commonest_error(self) -> str | None:
        failed = self.positions_in(FAILED)[:_ERRORS_TO_COUNT]
        errors = Counter(self.result_at(each).error["message"] for each in failed.tolist())
        return one_line(max(errors, key=errors.__getitem__), 300) if errors else None

    def withdraw(self, positions: Collection[int]) -> None:
        """Remove rows, so that they are done again."""
        if not positions:
            return
        gone = np.fromiter(positions, np.intp)
        old = os.dup(self._file)
        try:
            self._rewrite(self._as_saved(np.setdiff1d(self._saved(), gone)))
            for position in positions:
                line = os.pread(old, self.lengths[position], self.offsets[position])
                self.forget(position, decode_result(line))
        finally:
            os.close(old)

    def put_in_order(self) -> None:
        """Give the lines of a finished job the order of the input's rows."""
        if self.batch.rejected or np.any(np.diff(np.frombuffer(self.offsets, np.int64)) < 0):
            self._rewrite(range(len(self.batch)), in_order=True)

    def sync(self) -> None:
        with saving(self._name):
            os.fsync(self._file)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._file)

    def _saved(self) -> Positions:
        return np.flatnonzero(np.frombuffer(self.states, np.uint8) != TODO)

    def _as_saved(self, positions: Positions) -> Iterator[int]:
        return map(int, positions[np.argsort(np.frombuffer(self.offsets, np.int64)[positions])])

    def _append(self, line: bytes) -> None:
        try:
            write_all(self._file, line)
        except OSError as failure:
            with contextlib.suppress(OSError):  # If this fails too, the next start drops the tail.
                os.ftruncate(self._file, self._size)
            raise SaveError.of(failure, self._name) from None
        self._size += len(line)

    def _rejection_lines(self) -> dict[int, bytes]:
        """Return the lines for the input's bad rows, by their numbers."""
        return {
            number: line_of(rejection(f"{TAG}_{self._recipe}_rejected_{number}", id_, reason))
            for number, (id_, reason) in self.batch.rejected.items()
        }

    def _lines_of(self, positions: Iterable[int], *, in_order: bool) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its position. A bad row has none, and gets -1."""
        rejections = self._rejection_lines()
        number = 0
        for position in positions:
            while in_order and number in rejections:
                yield -1, rejections.pop(number)
                number += 1
            line = self.line_at(position)
            if not line.startswith(_OURS):
                row = decode_result(line)
                row.id = str(self.id_of(position, row))
                line = line_of(row)
            yield position, line
            number += 1
        yield from ((-1, line) for line in rejections.values())

    def _rewrite(self, positions: Iterable[int], *, in_order: bool = False) -> None:
        draft = self.path.with_name(f".{self.path.name}.draft")
        offsets = self.offsets[:]
        lengths = self.lengths[:]
        size = 0
        with saving(self._name):
            replacement = open_locked(draft)  # Locked before it takes the name.
            try:
                os.ftruncate(replacement, 0)
                os.fchmod(replacement, os.fstat(self._file).st_mode)
                with open(replacement, "ab", closefd=False) as file:
                    for position, line in self._lines_of(positions, in_order=in_order):
                        if position >= 0:
                            offsets[position] = size
                            lengths[position] = len(line)
                        size += file.write(line)
                os.fsync(replacement)
                draft.replace(self.path)
                self._file, replacement = replacement, self._file
            except OSError:
                draft.unlink(missing_ok=True)
                raise
            finally:
                os.close(replacement)
        self.offsets = offsets
        self.lengths = lengths
        self._size = size
        sync_folder(self.path.parent)
