"""The folders that a session's child processes log to, and keep temporary files in."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from pytest_batchgpu.machine.child import SpawnOptions


class Workspace:
    def __init__(self, logs: Path, temp: Path) -> None:
        self._logs = logs
        self._temp = temp
        self._numbers = itertools.count(1)

    def spawn_options(self, role: str, env: Mapping[str, str] | None = None) -> SpawnOptions:
        """Return the options for a new child process, with a log of its own named for ``role``."""
        log = self._logs / f"{role}-{next(self._numbers)}.log"
        return SpawnOptions(log, env or {}, temp_root=self._temp)
