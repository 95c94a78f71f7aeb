"""Takes the GPUs that engines use, and checks that they come back empty."""

import time
from collections.abc import Callable, Iterable, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.samples import GpuReading
from pytest_batchgpu.machine.lock import GpuLock
from pytest_batchgpu.machine.nvml import Gpu, Nvml
from pytest_batchgpu.settings.schema import Settings

SLACK_BYTES = 256 * 2**20
"""A change in memory that means nothing. The CUDA context of any process is larger."""


def memory_in_use(nvml: Nvml) -> dict[Gpu, int]:
    readings = zip(nvml.info.gpus, nvml.read(), strict=True)
    return {gpu: each.memory_bytes for gpu, each in readings if each.memory_bytes is not None}


class GpuClaim:
    """Locks on GPUs, held from the first local engine's start until the last one's stop."""

    def __init__(
        self,
        nvml: Nvml,
        settings: Settings,
        note: Callable[[str], None],
        heartbeat: Callable[[], None],
    ) -> None:
        self._nvml = nvml
        self._settings = settings
        self._note = note
        self._heartbeat = heartbeat
        self._locks: dict[Gpu, GpuLock] = {}
        self._before: dict[str, int] = {}
        """Each GPU's memory in use before it was taken, by UUID."""
        self._at_start: dict[Gpu, int] = {}

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu in self._nvml.info.gpus if gpu in self._locks]

    def take(self, gpus: Iterable[Gpu]) -> None:
        """Wait for the GPUs that an engine is about to start on."""
        new = sorted(set(gpus) - self._locks.keys(), key=lambda gpu: gpu.uuid)
        for gpu in new:  # Always in one order, so that two runs cannot deadlock.
            self._locks[gpu] = self._wait_for(gpu)
        self._at_start = memory_in_use(self._nvml)
        for gpu in filter(self._at_start.__contains__, new):
            used = self._before[gpu.uuid] = self._at_start[gpu]
            if used > max(2**30, 0.05 * (gpu.memory_bytes or 0)):
                holders = self._nvml.process_count(gpu)
                self._note(
                    f"Something else already holds {units.size(used)} of {gpu.name} ({gpu.uuid}"
                    f"{f'; processes: {holders}' if holders else ''}). The engine gets a smaller"
                    " cache, and the GPU's readings include it."
                )

    def follow_the_memory(self, guessed: Sequence[Gpu]) -> None:
        """After a start on ``guessed`` GPUs, move the locks to those whose memory grew.

        A GPU that another run has locked grew for that run's engine.
        """
        now = memory_in_use(self._nvml)
        grown = [gpu for gpu in now if now[gpu] > self._at_start.get(gpu, now[gpu]) + SLACK_BYTES]
        for gpu in grown:
            if gpu not in self._locks and (lock := GpuLock(gpu.uuid)).try_to_take():
                self._locks[gpu] = lock
                self._before[gpu.uuid] = self._at_start[gpu]
        if self._locks.keys() & grown:
            for gpu in guessed:
                if gpu in now and now[gpu] <= self._at_start.get(gpu, 0) + SLACK_BYTES:
                    self._locks.pop(gpu).release()

    def holds_a_model(self, readings: Sequence[GpuReading]) -> bool | None:
        """Whether more memory is in use than before the engine. None if that cannot be read."""
        grown = [
            each.memory_bytes > self._before[each.uuid] + SLACK_BYTES
            for each in readings
            if each.memory_bytes is not None and each.uuid in self._before
        ]
        return any(grown) if grown else None

    def release(self) -> str | None:
        """Wait for the memory to return to its earlier level. Says what leaked if it does not."""
        deadline = time.monotonic() + self._settings.release_timeout
        try:
            while (leaks := self._leaks()) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for lock in self._locks.values():
                lock.release()
        if not leaks:
            return None
        return (
            f"GPU memory leak: {' and '.join(leaks)} still in use"
            f" {units.duration(self._settings.release_timeout)} after the engine stopped."
        )

    def _leaks(self) -> list[str]:
        return [
            f"{units.size(used - self._before[gpu.uuid])} of {gpu.uuid}"
            for gpu, used in memory_in_use(self._nvml).items()
            if gpu in self._locks and used > self._before.get(gpu.uuid, used) + SLACK_BYTES
        ]

    def _wait_for(self, gpu: Gpu) -> GpuLock:
        lock = GpuLock(gpu.uuid)
        deadline = time.monotonic() + self._settings.start_timeout
        while not lock.try_to_take():
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Another run still holds {gpu.uuid} after"
                    f" {units.duration(self._settings.start_timeout)}."
                    " Raise start_timeout, or choose another GPU with CUDA_VISIBLE_DEVICES."
                )
            self._note(f"Waiting for another run to release {gpu.name} ({gpu.uuid}).")
            self._heartbeat()
            time.sleep(0.1)
        return lock
