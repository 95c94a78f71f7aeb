"""An engine in a Ray actor, with the sampler of its own node. Each node needs this package."""

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from msgspec import structs

from pytest_batchgpu.engines.factory import make_engine
from pytest_batchgpu.engines.process import Site
from pytest_batchgpu.engines.protocol import Body, Completion, EngineInfo, Gauges, Reply
from pytest_batchgpu.errors import BatchGpuError, EngineError, InputError
from pytest_batchgpu.evidence.samples import NodeReading, Replica
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.telemetry.host import Host
from pytest_batchgpu.telemetry.nvml import Nvml
from pytest_batchgpu.text import one_line

_PLACEMENT_TIMEOUT_S = 60.0


class Cluster:
    """Connects once for all its replicas, and refuses a cluster that could never place them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._ray: Any = None

    def connect(self) -> Any:
        with self._lock:
            if self._ray is None:
                ray = _join(str(self.settings.ray_address))
                self._require_gpus(ray)
                self._ray = ray
        return self._ray

    def _require_gpus(self, ray: Any) -> None:
        replicas, each = self.settings.replicas, self.settings.gpus_per_replica
        per_node = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
        if each and sum(gpus // each for gpus in per_node) < replicas:
            raise InputError(
                f"{replicas} replicas with gpus_per_replica = {each} do not fit on the Ray cluster,"
                f" whose {len(per_node)} nodes have {sum(per_node):g} GPUs. Ask for fewer, add"
                " nodes, or set gpus_per_replica = 0 to run on CPUs."
            )


def _join(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ModuleNotFoundError:
        raise InputError(
            "ray_address needs Ray. Install pytest-batchgpu with its [ray] extra."
        ) from None
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        if not ray.is_initialized():
            if port.isdecimal():  # Ray itself would retry for minutes.
                socket.create_connection((host, int(port)), timeout=5).close()
            ray.init(address=address, log_to_driver=False, logging_level="error")
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(
            f"Cannot join the Ray cluster at {address}: {one_line(str(error))}. Check ray_address."
        ) from None
    return ray


class Node:
    """The actor. It returns our errors as values, so that they come back without Ray's wrapping."""

    def __init__(self, settings: Settings, env: dict[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="batchgpu-")
        self._log, temp = Path(self._folder.name, "engine.log"), Path(self._folder.name, "tmp")
        temp.mkdir()
        self._nvml, self._host = Nvml(), Host(temp)  # Ray has set CUDA_VISIBLE_DEVICES.
        self._has_gpus = settings.gpus_per_replica > 0
        expectation = {"BATCHGPU_EXPECT_GPU": "1"} if self._has_gpus else {}
        self._engine = make_engine(settings, Site(self._log, expectation | env, None, temp))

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


class RayEngine:
    def __init__(self, cluster: Cluster, site: Site) -> None:
        self.progress = 0
        self.remote: list[NodeReading] = []
        self._cluster, self._site = cluster, site
        self._ray: Any = None
        self._actor: Any = None
        self._sampling: asyncio.Task[None] | None = None

    @property
    def process_ids(self) -> list[int]:
        return []

    async def start(self) -> EngineInfo:
        settings = self._cluster.settings
        self._ray = await asyncio.to_thread(self._cluster.connect)
        needs = {
            "num_cpus": 0 if settings.gpus_per_replica else 1,
            "num_gpus": settings.gpus_per_replica,
        }
        actor = self._ray.remote(**needs, scheduling_strategy="SPREAD", max_concurrency=10**5)(Node)
        self._actor = actor.remote(settings, dict(self._site.env))
        try:
            async with asyncio.timeout(_PLACEMENT_TIMEOUT_S):
                replica = await self._result(self._actor.place.remote())
        except TimeoutError:
            raise EngineError(
                f"Ray found no room for it in {_PLACEMENT_TIMEOUT_S:.0f} s: other work holds the"
                " cluster's GPUs or CPUs. See `ray status`."
            ) from None
        self._sampling = asyncio.create_task(self._sample(settings.sample_interval))
        info: EngineInfo = await self._call("start")
        return structs.replace(info, replicas=[replica])

    async def complete(self, body: Body) -> Completion:
        started = time.monotonic()
        result: Completion = await self._call("complete", body)
        result.latency_s = time.monotonic() - started
        return result

    async def relay(self, path: str, body: Body) -> Reply:
        reply: Reply = await self._call("relay", path, body)
        return reply

    async def gauges(self) -> Gauges | None:
        with contextlib.suppress(EngineError):  # Its requests report the loss, by name.
            found: Gauges | None = await self._call("gauges")
            return found
        return None

    async def reset_cache(self) -> bool:
        return bool(await self._call("reset_cache"))

    async def check(self) -> None:
        await self._call("check")

    def log_tail(self) -> str:
        return ""

    async def stop(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(EngineError, TimeoutError):
                async with asyncio.timeout(30 if self._sampling else 0):
                    self._site.log.write_bytes(await self._result(actor.stop.remote()))
            self._ray.kill(actor)

    async def _sample(self, interval_s: float) -> None:
        with contextlib.suppress(EngineError):
            while True:
                self.progress, reading = await self._result(self._actor.sample.remote())
                self.remote = [reading]
                await asyncio.sleep(interval_s)
        self.remote = [NodeReading([], None, None)]

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._result(self._actor.call.remote(method, *arguments))

    async def _result(self, reference: Any) -> Any:
        try:
            result = await reference
        except self._ray.exceptions.RayError as error:
            lines = [line for line in str(error).splitlines() if line.strip()]
            raise EngineError(f"Its Ray actor or node died: {one_line(lines[-1], 400)}") from None
        if isinstance(result, BatchGpuError):
            raise result
        return result
