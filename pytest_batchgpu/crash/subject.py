"""A job under test, and one start of it."""

import asyncio
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_batchgpu.crash import file_tracing
from pytest_batchgpu.crash.operations import SCRATCH, Follower
from pytest_batchgpu.crash.proxy import Proxy
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.machine.child import Child, SpawnOptions, fill_command
from pytest_batchgpu.settings.schema import Command, Settings
from pytest_batchgpu.workload.record import Record

OUTPUT = "output.jsonl"


@dataclass(frozen=True)
class JobUnderTest:
    command: Command
    input: Path
    rows: Path | None
    """The same records as rows of their dataset, for a job that asks for that."""
    records: Sequence[Record]
    model: str
    batch_size: int
    spawn: SpawnOptions
    settings: Settings
    proxy: Proxy | None
    """None for a job that loads its own model."""

    @property
    def ids(self) -> list[str]:
        return [record.id for record in self.records]

    @property
    def id_field(self) -> str | None:
        return self.settings.job.id_field or (self.settings.data.id_field if self.rows else None)

    @property
    def given_rows(self) -> dict[str, Row]:
        """What ``{rows}`` holds, by id. A job may copy that to its output."""
        return {record.id: record.row for record in self.records} if self.rows else {}

    def command_in(self, folder: Path) -> list[str]:
        values = {
            "input": self.input,
            "rows": self.rows,
            "output": folder / OUTPUT,
            "state": folder / "state",
            "scratch": folder / SCRATCH,
            "url": self.proxy.url if self.proxy else "",
            "model": self.model,
            "batch_size": self.batch_size,
        }
        return fill_command(self.command, values)


class Start:
    """The job's processes. With a ``follower``, they stand still once a stop is due."""

    def __init__(
        self, job: JobUnderTest, folder: Path, follower: Follower | None, on_due: Callable[[], None]
    ) -> None:
        for name in ("state", SCRATCH):
            (folder / name).mkdir(exist_ok=True)
        command = job.command_in(folder)
        self.follower = follower
        self._channel, theirs = socket.socketpair()
        with theirs:
            if follower and follower.exact:
                self.child = Child(
                    file_tracing.traced(command, folder), job.spawn, stdin=theirs.fileno()
                )
            else:
                self.child = Child(command, job.spawn)
        self._following = follower and asyncio.create_task(self._follow(follower, folder, on_due))

    async def end(self) -> None:
        self.child.send(signal.SIGKILL)
        await self.child.stop()
        if self._following:
            self._following.cancel()
            await asyncio.gather(self._following, return_exceptions=True)
        self._channel.close()

    async def _follow(self, follower: Follower, folder: Path, on_due: Callable[[], None]) -> None:
        if follower.exact:
            await file_tracing.trace(self._channel, follower.is_due_at)
        else:
            await file_tracing.watch(folder, follower.is_due_at)
            self.child.send(signal.SIGSTOP)
        on_due()
