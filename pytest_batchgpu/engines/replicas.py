"""Builds the engine that the settings ask for: one, or a pool of replicas."""

import os
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.devices import replica_shares, uses_this_machine
from pytest_batchgpu.engines.factory import make_engine
from pytest_batchgpu.engines.http.endpoint import Endpoint
from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.engines.ray.cluster import Cluster
from pytest_batchgpu.engines.ray.engine import RayEngine
from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.settings.schema import Settings


def build_engine(settings: Settings, spawn: SpawnOptions, machine: GpuInfo) -> Engine:
    if not settings.ray_address:  # In this order, CUDA numbers the cards as NVML does.
        order = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        spawn = replace(spawn, env={"CUDA_DEVICE_ORDER": order, **spawn.env})
    if settings.replica_count == 1 and not settings.ray_address:
        return make_engine(settings, spawn)
    return Pool(list(_members(settings, spawn, machine)))


def _members(
    settings: Settings, spawn: SpawnOptions, machine: GpuInfo
) -> Iterator[tuple[Engine, Replica]]:
    cluster = Cluster(settings)
    gpus = machine.gpus if not settings.urls and uses_this_machine(settings) else ()
    shares = replica_shares(settings, gpus)
    for number in range(1, settings.replica_count + 1):
        own = replace(spawn, log=spawn.log.with_suffix(f".{number}.log"))
        if settings.ray_address:
            yield RayEngine(cluster, own), Replica(number, "on Ray")
        elif settings.urls:
            url = settings.urls[number - 1]
            yield (
                make_engine(structs.replace(settings, url=url), own),
                Replica(number, str(Endpoint(url, None))),
            )
        else:
            share = shares[number - 1]
            # vLLM reads these as numbers, which cannot name a MIG instance.
            visible = ",".join(g.uuid if g.uuid.startswith("MIG") else str(g.index) for g in share)
            if gpus:
                expected = {
                    "BATCHGPU_EXPECT_GPU": "1" if share else "",
                    "CUDA_VISIBLE_DEVICES": visible,
                }
                own = replace(own, env={**own.env, **expected})
            place = f"GPU {visible}" if share else "CPU"
            yield (
                make_engine(settings, own),
                Replica(number, place, [g.uuid for g in share], [g.name for g in share]),
            )
