"""Child processes whose whole trees end when we do, with their commands and folders."""

import asyncio
import contextlib
import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.text import one_line

GRACE_S = 5.0
"""Between SIGTERM and SIGKILL when a tree is ended."""
_GUARD = Path(__file__).with_name("guard.py")
_VLLM_SOCKETS = "VLLM_RPC_BASE_PATH"
_LONGEST_SOCKET_FOLDER = 70
"""A socket's path holds 107 bytes, and vLLM's names take 37. By default it uses TMPDIR."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception): \S")


@dataclass(frozen=True)
class SpawnOptions:
    """The log, environment and folders to start a child process with."""

    log: Path
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    temp_root: Path | None = None
    """The child's own temporary folder is made in here, so that its size can be measured.

    If we are killed, the guard removes all of it.
    """
    secrets: Sequence[str] = ()
    """These are kept out of the log."""


class Child:
    """A command that runs under guard.py, with a log and a temporary folder of its own.

    We hold one end of a socket, over which signals go to the whole tree. When that end closes,
    even because we were killed, the guard ends the tree.
    """

    def __init__(
        self,
        command: Sequence[str],
        spawn: SpawnOptions,
        *,
        stdin: int = subprocess.DEVNULL,
        grace_s: float = GRACE_S,
    ) -> None:
        self._log = spawn.log
        self._control, theirs = socket.socketpair()
        temp = tempfile.mkdtemp(prefix="", dir=spawn.temp_root)
        guard = [sys.executable, "-P", str(_GUARD), str(theirs.fileno()), str(grace_s)]
        secrets = "\n".join(spawn.secrets)
        env = {**spawn.env, "TMPDIR": temp, "BATCHGPU_GUARD_SECRETS": secrets}
        if len(os.fsencode(temp)) > _LONGEST_SOCKET_FOLDER and _VLLM_SOCKETS not in os.environ:
            env[_VLLM_SOCKETS] = self._short_name_for(temp)
        with theirs, spawn.log.open("ab") as log:
            self._log_start = log.tell()
            self._guard = subprocess.Popen(
                [*guard, temp, spawn.temp_root or "", *command],
                stdin=stdin,
                stdout=log,
                stderr=log,
                cwd=spawn.cwd,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _short_name_for(self, folder: str) -> str:
        """Return another path to ``folder``, which lasts as long as this object."""
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    @property
    def pid(self) -> int:
        """The guard's id: the root of the tree."""
        return self._guard.pid

    @property
    def status(self) -> int | None:
        """The exit status, as a shell gives it. None until the whole tree has ended."""
        return self._guard.poll()

    def send(self, number: signal.Signals) -> None:
        """Signal every process of the tree."""
        with contextlib.suppress(OSError):
            self._control.send(bytes([number]))

    async def wait(self, timeout_s: float = float("inf")) -> int | None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while self.status is None and loop.time() < deadline:
            await asyncio.sleep(0.01)
        return self.status

    async def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        await self.wait()

    def how_it_ended(self) -> str:
        status = self.status or 0
        if status < 0:  # The guard itself was killed, and the tree with it.
            status = 128 - status
        if status - 128 not in list(signal.Signals):
            return f"exited with status {status}"
        name = signal.Signals(status - 128).name
        return f"was ended by {name}" + (" (often: out of RAM)" if name == "SIGKILL" else "")

    def log_text(self) -> str:
        """Return what it has logged, up to the last 256 KiB."""
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - 2**18))
            return _COLOUR.sub("", log.read().decode(errors="replace"))

    def log_tail(self, lines: int = 12) -> str:
        """Return the log's last lines, after its first exception, which is usually the cause."""
        written = [line for line in self.log_text().splitlines() if line.strip()]
        if not written:
            return f"\nIts log, {self._log.name}, is empty."
        shown = written[-lines:]
        cause = next(
            (line for line in written if _EXCEPTION.search(line) and "WARNING" not in line), None
        )
        if cause and cause not in shown:
            shown = [cause, "...", *shown]
        quoted = "".join(f"\n  | {one_line(line, 500)}" for line in shown)
        return f"\nFrom its log, {self._log.name}:{quoted}"


def fill_command(command: str | Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Split a command into words, and fill in each ``{name}``.

    Splitting comes first, so that a value is always one whole argument.
    """
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise InputError(
            f"Cannot read a command in the settings: {error}. Fix its quotes."
        ) from None
    if not words:
        raise InputError("A command in the settings is empty. Fill it in or remove it.")
    placeholder = re.compile(r"\{(\w+)\}")
    return [placeholder.sub(lambda m: str(values.get(m[1], m[0])), word) for word in words]


class Workspace:
    """The folders for the logs and temporary files of a session's children."""

    def __init__(self, logs: Path, temp: Path) -> None:
        self._logs = logs
        self._temp = temp
        self._numbers = itertools.count(1)

    def spawn_options(self, role: str, env: Mapping[str, str] | None = None) -> SpawnOptions:
        """Return the options for a new child process, with a log of its own named for ``role``."""
        log = self._logs / f"{role}-{next(self._numbers)}.log"
        return SpawnOptions(log, env or {}, temp_root=self._temp)
