"""A list that is too large for memory."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pytest_batchgpu.errors import SaveError

T = TypeVar("T")
_BYTES_IN_MEMORY = 2**23


class Spool(Generic[T]):
    """Keeps its items in a file without a name, which goes when the process does."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = str(folder) if folder else tempfile.gettempdir()
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        self._ends = array("Q", [0])
        self._is_at_the_end = True

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        start = self._ends[index]
        self._is_at_the_end = False
        self._file.seek(start)
        item: T = pickle.loads(self._file.read(self._ends[index + 1] - start))
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def append(self, item: T) -> None:
        try:
            if not self._is_at_the_end:
                self._file.seek(self._ends[-1])
                self._is_at_the_end = True
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))
        except OSError as error:
            raise SaveError.of(error, self._folder) from None

    def close(self) -> None:
        self._file.close()
