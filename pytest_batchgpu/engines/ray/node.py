"""The Ray actor: an engine, and the sampler of its node. Each node needs this package."""

import socket
import tempfile
from pathlib import Path

from pytest_batchgpu.engines.factory import make_engine
from pytest_batchgpu.errors import BatchGpuError
from pytest_batchgpu.evidence.samples import NodeReading, Replica
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.host import Host
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.settings.schema import Settings


class Node:
    """The actor. It returns our errors instead of raising them, because Ray would wrap them."""

    def __init__(self, settings: Settings, env: dict[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="batchgpu-")
        self._log = Path(self._folder.name, "engine.log")
        temp = Path(self._folder.name, "tmp")
        temp.mkdir()
        self._nvml = Nvml()  # Ray has set CUDA_VISIBLE_DEVICES.
        self._host = Host(temp)
        self._has_gpus = settings.gpus_per_replica > 0
        expectation = {"BATCHGPU_EXPECT_GPU": "1"} if self._has_gpus else {}
        self._engine = make_engine(settings, SpawnOptions(self._log, expectation | env, None, temp))

    async def place(self) -> Replica:
        gpus = self._nvml.info.gpus if self._has_gpus else ()
        return Replica(
            1, socket.gethostname(), [gpu.uuid for gpu in gpus], [gpu.name for gpu in gpus]
        )

    async def call(self, method: str, *arguments: object) -> object:
        try:
            return await getattr(self._engine, method)(*arguments)
        except BatchGpuError as error:
            return error

    async def sample(self) -> tuple[int, NodeReading]:
        host = self._host.read(self._engine.process_ids, thorough=False)
        gpus = self._nvml.read() if self._has_gpus else []
        return self._engine.progress, NodeReading(gpus, host.ram_bytes, host.temp_bytes)

    async def stop(self) -> bytes:
        await self._engine.stop()
        with self._folder:
            return self._log.read_bytes() if self._log.exists() else b""
