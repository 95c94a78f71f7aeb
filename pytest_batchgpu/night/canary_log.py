"""The canaries that a job has judged. The log lets the watch go on after a restart."""

import contextlib
from pathlib import Path

import msgspec
from msgspec import Struct

from pytest_batchgpu.errors import saving
from pytest_batchgpu.files.atomic import write_atomically

SECOND_LOOKS = 4
"""How many more canaries are sent at once after a doubtful flag, to settle it."""


class Judged(Struct, omit_defaults=True):
    id: str
    after: int | None
    """The position of the latest saved answer when it was sent."""
    fault: str | None
    text: str = ""
    suspects: int = 0
    """Rows that were saved during this many canaries, up to this one, must be redone."""
    stops: bool = False
    """The doubt is beyond chance."""


class CanaryLog:
    def __init__(self, file: Path, *, is_new: bool) -> None:
        self._file = file
        self.judged: list[Judged] = []
        if file.exists():
            for line in () if is_new else file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A crash tore it.
                    self.judged.append(msgspec.json.decode(line, type=Judged))
            self._rewrite()

    def add(self, judged: Judged) -> None:
        with saving(self._file), self._file.open("ab") as log:
            log.write(_line(judged))
        self.judged.append(judged)

    def in_doubt(self) -> list[int | None]:
        """Return the ``after`` of each canary whose rows are suspect and have not been cleared."""
        latest = list(enumerate(self.judged, 1))[-SECOND_LOOKS:]
        starts = [max(0, count - each.suspects) for count, each in latest if each.suspects]
        return [each.after for each in self.judged[min(starts) :]] if starts else []

    def settle(self) -> None:
        """Note that the suspect rows were withdrawn. After a stop, the watch begins anew."""
        if any(each.stops for each in self.judged):
            self.judged.clear()
        for each in self.judged:
            each.suspects = 0
        self._rewrite()

    def _rewrite(self) -> None:
        write_atomically(self._file, b"".join(map(_line, self.judged)))


def _line(judged: Judged) -> bytes:
    return msgspec.json.encode(judged) + b"\n"
