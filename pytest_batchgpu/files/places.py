"""A file's place: a path on this machine, or a URL that fsspec opens, such as s3://bucket/key."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any, cast

from pytest_batchgpu.errors import InputError, SaveError
from pytest_batchgpu.text import one_line


def is_url(name: object) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", str(name)) is not None


def place(name: str) -> Path:
    """Return a path. One for a URL is tried at once, so that wrong credentials are named early."""
    if not is_url(name):
        return Path(name)
    from upath import UPath

    try:
        path = UPath(name)
        path.exists()
    except Exception as error:  # Each store has errors of its own.
        raise InputError(f"Cannot reach {name}: {one_line(str(error))}") from None
    return Path(path.path) if path.protocol in ("file", "local") else cast(Path, path)


def upload(file: Path, url: Any) -> None:
    """An object store shows an object only when all of it has arrived."""
    try:
        url.fs.put_file(str(file), url.path)
    except Exception as error:
        raise SaveError(f"Cannot write to {url}: {one_line(str(error))}") from None


def try_to_write(path: Any) -> None:
    """Raise InputError unless a file can be made beside ``path``."""
    try:
        if is_url(path):
            trial = f"{path.parent.path}/.{path.name}.trial"
            path.fs.pipe_file(trial, b"")
            with contextlib.suppress(Exception):  # Not every writer may delete.
                path.fs.rm_file(trial)
        else:
            folder = path.resolve().parent
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except Exception as error:  # Each store has errors of its own.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(
            f"Cannot write to {path}: {one_line(cause).rstrip('.')}. Pass another --output."
        ) from None


def same_file(one: Path, other: Path) -> bool:
    if is_url(one) or is_url(other):
        return str(one) == str(other)
    return one.exists() and other.exists() and one.samefile(other)
