"""Records done, rate and time left: one live line on a terminal, occasional ones in a log."""

import time
from collections.abc import Callable

from pytest_batchgpu import units

_REDRAW_S = 0.2
_LOG_EVERY_S = 15.0
_ERASE = "\r\x1b[K"


class ProgressMeter:
    def __init__(self, write: Callable[[str], None], *, live: bool) -> None:
        self._write, self._live = write, live
        self._label = self._unit = ""
        self._done = self._done_at_first = 0
        self._total: int | None = None
        self._began = self._drawn_at = time.monotonic()
        self._open = False

    def show(self, label: str, done: int, total: int | None, unit: str = "records") -> None:
        if label != self._label:
            self._label = label
            self._began = time.monotonic()
            self._done_at_first = done
        self._done = done
        self._total = total
        self._unit = unit
        self.tick()

    def tick(self) -> None:
        now = time.monotonic()
        if not self._label or now - self._drawn_at < (_REDRAW_S if self._live else _LOG_EVERY_S):
            return
        if self._live:  # Start a line of our own, and then keep rewriting it.
            self._write((_ERASE if self._open else "\n") + self._line(now))
        else:
            self._write(("" if self._open else "\n") + self._line(now) + "\n")
        self._drawn_at, self._open = now, True

    def say(self, message: str) -> None:
        self._write((_ERASE if self._live and self._open else "\n") + message + "\n")

    def clear(self) -> None:
        if self._live and self._open:
            self._write(_ERASE)
        self._label, self._open = "", False

    def _line(self, now: float) -> str:
        seconds = now - self._began
        if not self._unit:
            return f"{self._label}: {units.duration(seconds)}"
        rate = (self._done - self._done_at_first) / max(seconds, 1e-9)
        of_total = f"/{self._total:,}" if self._total else ""
        line = f"{self._label}: {self._done:,}{of_total} {self._unit}"
        if rate:
            line += f", {units.number(rate)}/s"
        if rate and self._total:
            line += f", {units.duration((self._total - self._done) / rate)} left"
        return line
