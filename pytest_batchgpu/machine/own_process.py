"""Changes to our own process: its limit on open files, and its handling of SIGTERM."""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from pytest_batchgpu.errors import InputError

_SPARE_FILES = 128


def allow_connections(count: int) -> None:
    """Raise the open-file limit. Running out of files would look like errors of the engine."""
    needed = count + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise InputError(
            f"This batch size needs {needed:,} open files, and the limit is {hard:,}."
            f" Raise it with `ulimit -n {needed}`, or lower the batch size."
        ) from None


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """By default SIGTERM skips every teardown and report. Make it end the run as Ctrl-C does."""

    def interrupt(_number: int, _frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it twice.
        raise KeyboardInterrupt("SIGTERM")

    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
