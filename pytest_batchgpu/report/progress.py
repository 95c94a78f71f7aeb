"""Records done, rate and time left: one live line on a terminal, occasional ones in a log."""

import shutil
import threading
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_REDRAW_S = 0.2
_LOG_EVERY_S = 15.0
_WAITING = "{desc}: {elapsed}"
_COUNTING = "{desc}: {n:,}{unit}, {rate_noinv_fmt}"
_COUNTING_SLOWLY = "{desc}: {n:,}{unit} in {elapsed}"
_COUNTING_DOWN = "{desc}: {n:,}/{total:,}{unit}, {rate_noinv_fmt}, {remaining} left"


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm without its monitor thread and its lock between processes, which outlive a session."""

    monitor_interval = 0
    _lock = threading.RLock()


class _Screen:
    """The file that tqdm draws on. In a log, each redraw becomes a line."""

    def __init__(self, write: Callable[[str], None], live: bool) -> None:
        self._write = write
        self._live = live
        self._on_a_new_line = False

    def write(self, text: str) -> None:
        if text.strip() and not self._on_a_new_line:  # pytest's own line is unfinished.
            self._write("\n")
            self._on_a_new_line = True
        if self._live and self._on_a_new_line:
            self._write(text)
        elif text.strip():
            self._write(f"{text.strip()}\n")

    def flush(self) -> None:
        """``write`` has done that."""


class ProgressMeter:
    def __init__(self, write: Callable[[str], None], *, live: bool) -> None:
        self._write = write
        self._live = live
        self._bar: Any = None

    def show(self, label: str, done: int, total: int | None, unit: str = "records") -> None:
        """Show how far ``label`` has got. Without a ``unit``, show only how long it has taken."""
        if self._bar is None or self._bar.desc != label:
            self.clear()
            interval_s = _REDRAW_S if self._live else _LOG_EVERY_S
            without_total = {"": _WAITING, "records": _COUNTING}.get(unit, _COUNTING_SLOWLY)
            self._bar = _Bar(
                desc=label,
                initial=done,
                total=total,
                unit=f" {unit}",
                bar_format=_COUNTING_DOWN if total else without_total,
                file=_Screen(self._write, self._live),
                delay=interval_s,
                mininterval=interval_s,
                miniters=0,
                smoothing=0,
                position=0,
                ncols=shutil.get_terminal_size().columns - 1 if self._live else None,
                leave=False,
            )
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def tick(self) -> None:
        """Redraw, if that is due, so that the time moves on while nothing finishes."""
        if self._bar is not None:
            self._bar.update(0)

    def say(self, message: str) -> None:
        self._write(f"\n{message}\n")

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
