"""Works out whether an engine is on this machine, and which GPUs it will use, before it starts."""

import ipaddress
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pytest_batchgpu.engines.table import engine_kind
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.machine.nvml import Gpu
from pytest_batchgpu.settings.engine_names import DEFAULT_ENGINE
from pytest_batchgpu.settings.schema import Settings

_PARALLEL_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)
_PARALLEL_FLAG = re.compile(
    r"(?<![\w-])--?(?:tp|pp|dp|(?:tensor|pipeline|data)[-_]parallel)(?:[-_]size)?[= ](\d+)"
)
"""As vLLM and SGLang spell them."""


class Devices(NamedTuple):
    gpus: Sequence[Gpu]
    certain: bool
    """If not, they are a guess, to be corrected from where the engine's memory appears."""


def named_arguments(settings: Settings) -> dict[str, Any]:
    """Return ``engine_args`` under their Python names. A server's may be written as flags."""
    return {name.lstrip("-").replace("-", "_"): v for name, v in settings.engine_args.items()}


def gpus_per_replica(settings: Settings) -> int:
    """Return the setting, raised to what the engine's parallelism needs. Zero stays zero."""
    return settings.gpus_per_replica and max(settings.gpus_per_replica, _parallel_size(settings))


def replica_shares(settings: Settings, visible: Sequence[Gpu]) -> list[Sequence[Gpu]]:
    """Divide the visible GPUs among the replicas, in order. Raises InputError if too few."""
    each = gpus_per_replica(settings)
    replicas = settings.replicas
    if visible and replicas * each > len(visible):
        raise InputError(
            f"{replicas} replicas with {each} GPUs each need more than the {len(visible)} visible"
            " GPUs. Lower replicas, gpus_per_replica or the parallel sizes, or set ray_address."
        )
    return [visible[number * each : (number + 1) * each] for number in range(replicas)]


def planned_devices(settings: Settings, visible: Sequence[Gpu]) -> Devices:
    """Return the GPUs of this machine that the engine is expected to use."""
    if not (visible and uses_local_gpus(settings)):
        return Devices((), True)
    arguments = named_arguments(settings)
    # vLLM can also read its arguments from a file, and transformers can spread a model by itself.
    known = engine_kind(settings.engine or DEFAULT_ENGINE).gpus_from_args and not (
        settings.url or settings.engine_command or arguments.keys() & {"config", "device_map"}
    )
    each = _parallel_size(settings) if known else max(1, gpus_per_replica(settings))
    if settings.replicas > 1:
        shares = replica_shares(settings, visible)
        return Devices([gpu for share in shares for gpu in share[:each]], True)
    if named := re.fullmatch(r"cuda:(\d+)", str(arguments.get("device"))):
        return Devices(visible[int(named[1]) :][:1], True)
    return Devices(visible[: each * settings.replica_count], known or len(visible) == 1)


def _parallel_size(settings: Settings) -> int:
    command = settings.engine_command or ""
    flags = _PARALLEL_FLAG.findall(command if isinstance(command, str) else " ".join(command))
    sizes = [*flags, *(str(named_arguments(settings).get(name)) for name in _PARALLEL_SIZES)]
    return max(1, math.prod(int(size) for size in sizes if size.isdecimal()))


def uses_this_machine(settings: Settings) -> bool:
    if not settings.urls:
        return not settings.ray_address and engine_kind(settings.engine or DEFAULT_ENGINE).local
    if settings.server_is_local is not None:
        return settings.server_is_local
    return all(_is_loopback(urlsplit(url).hostname or "") for url in settings.urls)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def uses_local_gpus(settings: Settings) -> bool:
    return uses_this_machine(settings) and named_arguments(settings).get("device") != "cpu"
