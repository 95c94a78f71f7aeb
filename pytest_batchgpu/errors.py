"""The errors that reach users as one message, without a traceback."""

import errno
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from pytest_batchgpu.text import one_line

_FIXES = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space.",
    errno.EFBIG: "Free some space, or raise `ulimit -f`.",
    errno.EMFILE: "Raise the limit with `ulimit -n`.",
}


class BatchGpuError(Exception):
    """A failure whose message names its cause and, where there is one, the fix."""

    exit_status = 1


class InputError(BatchGpuError):
    """The settings, or a file they name, are wrong."""

    exit_status = 4


class SaveError(InputError):
    """One of our own files cannot be written."""

    @classmethod
    def of(cls, error: OSError, path: str | PathLike[str]) -> "SaveError":
        return cls(f"Cannot write to {explain(error, path)}")


class EngineError(BatchGpuError):
    """The engine did not start, died or stalled."""


class NoEvidence(Exception):
    """What a gate needs was not collected, so the gate fails."""


class OutOfTime(BatchGpuError):
    """The run overstayed its ``time_budget``."""


class Dropped(BatchGpuError):
    """A candidate of ``batchgpu tune`` is not worth more time, for its pace or its answers."""


def explain(error: OSError, path: str | PathLike[str] | None = None) -> str:
    """Return a system error as a message, with its file and, if there is a usual one, its fix."""
    where = path or error.filename
    cause = f"{f'{where}: ' if where else ''}{error.strerror or error}."
    return f"{cause} {_FIXES.get(error.errno or 0, '')}".strip()


def locate(error: BaseException) -> str:
    """Return an error from the user's code as one line, with the place where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith((str(Path(__file__).parent), "<", inspect.__file__))
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {one_line(str(error))}{place}"


@contextmanager
def saving(path: str | PathLike[str]) -> Iterator[None]:
    """Turn a system error in a block that writes ``path`` into a SaveError."""
    try:
        yield
    except OSError as error:
        raise SaveError.of(error, path) from None
