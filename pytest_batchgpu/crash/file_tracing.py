"""Two ways to see a job's operations on its files: by tracing it, or else by watching the files."""

import asyncio
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_batchgpu.machine import child

_TRACER = [sys.executable, "-IS", str(Path(child.__file__).with_name("tracer.py"))]
_POLL_S = 0.001

IsDue = Callable[[int, str, str], bool]
"""Takes a thread, an operation and a path, and says whether the job is to be stopped there."""


@functools.cache
def can_trace() -> bool:
    """Whether the tracer sees a file being made. A container or a debugger can forbid that."""
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory() as folder:
        ours.send(b".")
        command = traced(["mkdir", f"{folder}/seen"], Path(folder))
        subprocess.run(command, stdin=theirs.fileno(), capture_output=True)
        theirs.shutdown(socket.SHUT_WR)
        return b"seen" in ours.recv(4096)


async def trace(channel: socket.socket, is_due: IsDue) -> None:
    """Let operations through until one is due. The job then stands still, just before it."""
    loop = asyncio.get_running_loop()
    pending = b""
    channel.setblocking(False)
    with contextlib.suppress(ConnectionError):
        while piece := await loop.sock_recv(channel, 2**16):
            if (pending := pending + piece).endswith(b"\n"):
                if is_due(*json.loads(pending)):
                    return
                pending = b""
                await loop.sock_sendall(channel, b".")
    await asyncio.Future()  # The job has ended, and nothing will be due.


def traced(command: Sequence[str], folder: Path) -> list[str]:
    return [*_TRACER, str(folder.resolve()), *command]


async def watch(folder: Path, is_due: IsDue) -> None:
    """Return as soon as possible after an operation that is due."""
    before = _files_in(folder)
    while True:
        await asyncio.sleep(_POLL_S)
        now = _files_in(folder)
        for path in sorted(before.keys() | now.keys()):
            operation = _operation(before.get(path), now.get(path))
            if operation and is_due(0, operation, path):
                return
        before = now


def _operation(old: os.stat_result | None, new: os.stat_result | None) -> str | None:
    if old is None or new is None:
        return "unlink" if new is None else "create"
    if old.st_ino != new.st_ino:
        return "rename"
    if old.st_size > new.st_size:
        return "truncate"
    return "write" if (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns) else None


def _files_in(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                found[str(Path(parent, name).relative_to(folder))] = Path(parent, name).stat()
    return found
