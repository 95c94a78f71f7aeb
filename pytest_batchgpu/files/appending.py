"""The system calls behind a log that has one writer and outlives a crash."""

import contextlib
import fcntl
import os
from pathlib import Path

from pytest_batchgpu.errors import InputError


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
