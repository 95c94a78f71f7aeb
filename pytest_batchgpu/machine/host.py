"""RAM, CPU time and temporary storage of the process trees that we started."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_SURVEY_SHARE = 0.001
"""The share of a core that may go to listing processes and files, which is slow."""
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class HostReading(NamedTuple):
    ram_bytes: int | None = None
    cpu_s: float | None = None
    temp_bytes: int | None = None


class Host:
    def __init__(self, temp_root: Path) -> None:
        self._temp_root = temp_root
        self._roots: Sequence[int] = ()
        self._ticks: dict[int, int] = {}
        self._total_ticks = self._temp_bytes = 0
        self._survey_at = 0.0

    def read(self, roots: Sequence[int], *, thorough: bool) -> HostReading:
        """Measure the processes below ``roots``. The roots are guards, and are not counted."""
        if not roots:
            return HostReading()
        changed = roots != self._roots or not self._ticks
        if thorough or changed or time.monotonic() >= self._survey_at:
            self._survey(roots)
        pages = 0
        for pid, before in list(self._ticks.items()):
            try:
                resident, self._ticks[pid] = _stat(pid)
            except (OSError, IndexError):
                del self._ticks[pid]
            else:
                pages += resident
                self._total_ticks += self._ticks[pid] - before
        cpu_s = self._total_ticks / _TICKS_PER_S if pages or self._total_ticks else None
        return HostReading(pages * _PAGE_BYTES or None, cpu_s, self._temp_bytes)

    def _survey(self, roots: Sequence[int]) -> None:
        began = time.thread_time()
        found = []
        for root in roots:
            with contextlib.suppress(psutil.Error):
                found += psutil.Process(root).children(recursive=True)
        self._roots = roots
        self._ticks = {process.pid: self._ticks.get(process.pid, 0) for process in found}
        self._temp_bytes = _size_of(self._temp_root)
        self._survey_at = time.monotonic() + (time.thread_time() - began) / _SURVEY_SHARE


def _stat(pid: int) -> tuple[int, int]:
    """Return a process's resident pages and CPU ticks. psutil is too slow for every sample."""
    file = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        fields = os.read(file, 1024).rpartition(b")")[2].split()
    finally:
        os.close(file)
    return int(fields[21]), int(fields[11]) + int(fields[12])


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total
