"""Writing that outlives a crash: replacing a file in one step, and appending to a locked log."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.errors import InputError, saving


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file. However the process ends, it holds all the old content or all the new.

    With ``sync``, that holds after a power cut too.
    """
    draft = path.with_name(f".{path.name}.draft")
    with saving(path):
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)  # On a full disk, it holds the only space left.


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def open_locked(path: Path) -> int:
    """Open a file for appending, with a lock that the kernel releases when its holder dies."""
    file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file), path.stat()):  # Its writer has just replaced it.
            raise BlockingIOError
    except BlockingIOError:
        os.close(file)
        raise InputError(
            f"Another batchgpu run is writing to {path}. Wait for it, or pass another --output."
        ) from None
    return file


def write_all(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
