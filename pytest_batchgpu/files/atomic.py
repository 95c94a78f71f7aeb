"""Replaces a file in one step."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.errors import saving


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
