"""RAM, CPU time and temporary storage of the process trees that we started."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_SURVEY_SHARE = 0.002
"""Finding processes and files is slow, so it gets this share of a core and no more."""


class HostReading(NamedTuple):
    ram_bytes: int | None = None
    cpu_s: float | None = None
    temp_bytes: int | None = None


class Host:
    def __init__(self, temp_root: Path) -> None:
        self._temp_root = temp_root
        self._roots: Sequence[int] = ()
        self._processes: dict[psutil.Process, float] = {}
        self._cpu_s = 0.0
        self._temp_bytes = 0
        self._survey_at = 0.0

    def read(self, roots: Sequence[int], *, thorough: bool) -> HostReading:
        """``roots`` are guards: what counts is everything below them."""
        if not roots:
            return HostReading()
        if (
            thorough
            or roots != self._roots
            or not self._processes
            or time.monotonic() >= self._survey_at
        ):
            self._survey(roots)
        sizes = []
        for process, before in self._processes.items():
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_info().rss)
                times = process.cpu_times()
                self._processes[process] = times.user + times.system
                self._cpu_s += times.user + times.system - before
        return HostReading(sum(sizes) or None, self._cpu_s, self._temp_bytes)

    def _survey(self, roots: Sequence[int]) -> None:
        began = time.thread_time()
        found = []
        for root in roots:
            with contextlib.suppress(psutil.Error):
                found += psutil.Process(root).children(recursive=True)
        self._roots = roots
        self._processes = {process: self._processes.get(process, 0.0) for process in found}
        self._temp_bytes = _size_of(self._temp_root)
        self._survey_at = time.monotonic() + (time.thread_time() - began) / _SURVEY_SHARE


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total
