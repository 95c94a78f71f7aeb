"""The connection to a Ray cluster."""

import os
import socket
import threading
from typing import Any

from pytest_batchgpu.engines.devices import gpus_per_replica
from pytest_batchgpu.errors import EngineError, InputError
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import one_line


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
        replicas = self.settings.replicas
        each = gpus_per_replica(self.settings)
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
