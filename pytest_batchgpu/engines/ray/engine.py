"""An engine in a Ray actor, behind the same protocol as a local one."""

import asyncio
import contextlib
import time
from typing import Any

from msgspec import structs

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.devices import gpus_per_replica
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.engines.ray.cluster import Cluster
from pytest_batchgpu.engines.ray.node import Node
from pytest_batchgpu.errors import BatchGpuError, EngineError
from pytest_batchgpu.evidence.samples import Gauges, NodeReading
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.text import one_line

_PLACEMENT_TIMEOUT_S = 60.0


class RayEngine(Engine):
    def __init__(self, cluster: Cluster, spawn: SpawnOptions) -> None:
        self._progress = 0
        self._readings: list[NodeReading] = []
        self._cluster = cluster
        self._spawn = spawn
        self._ray: Any = None
        self._actor: Any = None
        self._sampling: asyncio.Task[None] | None = None

    @property
    def progress(self) -> int:
        return self._progress

    @property
    def remote(self) -> list[NodeReading]:
        return self._readings

    async def start(self) -> EngineInfo:
        settings = self._cluster.settings
        self._ray = await asyncio.to_thread(self._cluster.connect)
        needs = {
            "num_cpus": 0 if settings.gpus_per_replica else 1,
            "num_gpus": gpus_per_replica(settings),
        }
        actor = self._ray.remote(**needs, scheduling_strategy="SPREAD", max_concurrency=10**5)(Node)
        self._actor = actor.remote(settings, dict(self._spawn.env))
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

    async def send(self, request: Request) -> Reply:
        started = time.monotonic()
        reply: Reply = await self._call("send", request)
        reply.latency_s = time.monotonic() - started
        return reply

    async def gauges(self) -> Gauges | None:
        with contextlib.suppress(EngineError):  # Its requests report the loss, by name.
            found: Gauges | None = await self._call("gauges")
            return found
        return None

    async def render(self, body: Body) -> str | None:
        text: str | None = await self._call("render", body)
        return text

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        scores: list[TokenScore] | None = await self._call("score", tokens)
        return scores

    async def reset_cache(self) -> bool:
        return bool(await self._call("reset_cache"))

    async def check(self) -> None:
        await self._call("check")

    async def stop(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        actor = self._actor
        self._actor = None
        if actor is not None:
            with contextlib.suppress(EngineError, TimeoutError):
                async with asyncio.timeout(30 if self._sampling else 0):
                    self._spawn.log.write_bytes(await self._result(actor.stop.remote()))
            self._ray.kill(actor)

    async def _sample(self, interval_s: float) -> None:
        with contextlib.suppress(EngineError):
            while True:
                self._progress, reading = await self._result(self._actor.sample.remote())
                self._readings = [reading]
                await asyncio.sleep(interval_s)
        self._readings = [NodeReading([], None, None)]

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
