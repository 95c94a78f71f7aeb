"""The visible GPUs and their readings. A reading that NVML cannot give is None, never zero."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pynvml
from msgspec import Struct

from pytest_batchgpu.evidence.samples import GpuReading

T = TypeVar("T")

_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "thermal", 0x80: "power brake"}
_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia/version")


class Gpu(Struct, frozen=True):
    uuid: str
    name: str
    memory_bytes: int | None
    index: int
    """CUDA's number for the card. It skips closed cards, and MIG instances share their card's."""


class GpuInfo(Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    """In the order of CUDA_VISIBLE_DEVICES."""
    driver: str | None = None
    problem: str | None = None
    """Why a driver that is installed does not work."""

    @property
    def has_driver(self) -> bool:
        return bool(self.driver or self.problem)


class Nvml:
    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._lacks: defaultdict[str, set[object]] = defaultdict(set)
        self._open = False
        try:
            pynvml.nvmlInit()
            self._open = True
            gpus = _visible(list(self._all()), os.environ.get("CUDA_VISIBLE_DEVICES"))
            self.info = GpuInfo(tuple(gpus), pynvml.nvmlSystemGetDriverVersion())
        except pynvml.NVMLError as error:
            no_library = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            absent = no_library and not any(Path(name).exists() for name in _DRIVER_FILES)
            self.info = GpuInfo(problem=None if absent else f"NVML says: {error}")

    def read(self, gpus: Sequence[Gpu] | None = None) -> list[GpuReading]:
        """Read some of the visible GPUs, or by default all of them."""
        return [
            _read(gpu.uuid, self._handles[gpu.uuid], self._lacks[gpu.uuid])
            for gpu in (self.info.gpus if gpus is None else gpus)
        ]

    def process_count(self, gpu: Gpu) -> int | None:
        """Count the GPU's processes. Their ids are of no use: they may be another namespace's."""
        found = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handles[gpu.uuid])
        return None if found is None else len(found)

    def close(self) -> None:
        if self._open:
            self._open = False
            _optional(pynvml.nvmlShutdown)

    def _all(self) -> Iterator[Gpu]:
        count = pynvml.nvmlDeviceGetCount()
        reached = 0
        for index in range(count):
            try:
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                handles = {pynvml.nvmlDeviceGetUUID(h): h for h in _mig_instances(card) or [card]}
            except pynvml.NVMLError as error:
                # Another job's card may be closed to us. That matters only if all of them are.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION or (
                    index == count - 1 and not reached
                ):
                    raise
                continue
            self._handles |= handles
            for uuid, handle in handles.items():
                memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
                name = _optional(pynvml.nvmlDeviceGetName, handle) or "unknown GPU"
                yield Gpu(uuid, name, memory.total if memory else None, reached)
            reached += 1


def _mig_instances(card: Any) -> list[Any]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if mode and not mode[0]:
        return []
    slots = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    found = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
    return [handle for handle in found if handle]


def _visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES. As in CUDA, it ends at an entry that names no one device."""
    if setting is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.isdecimal():
            matches = [gpu for gpu in gpus if gpu.index == int(entry)][:1]
        else:
            matches = [gpu for gpu in gpus if len(entry) > 4 and gpu.uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _read(uuid: str, handle: Any, lacks: set[object]) -> GpuReading:
    """Read one GPU. Calls that it or its driver lacks are noted in ``lacks``, and not retried."""
    errors: list[int] = []

    def ask(function: Callable[..., T], *more: object) -> T | None:
        try:
            return None if (function, more) in lacks else function(handle, *more)
        except pynvml.NVMLError as error:
            if error.value in (
                pynvml.NVML_ERROR_NOT_SUPPORTED,
                pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            ):
                lacks.add((function, more))
            errors.append(error.value)
            return None

    rates = ask(pynvml.nvmlDeviceGetUtilizationRates)
    # Version 2 leaves out what the driver reserves; older drivers have only version 1.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
    memory = memory or ask(pynvml.nvmlDeviceGetMemoryInfo)
    silent = not rates and not memory and pynvml.NVML_ERROR_UNKNOWN in errors
    milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage)
    millijoules = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)
    celsius = ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
    events = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
    if events is None:
        events = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    return GpuReading(
        uuid=uuid,
        utilization=rates.gpu / 100 if rates else None,
        memory_bytes=memory.used if memory else None,
        power_w=None if milliwatts is None else milliwatts / 1000,
        energy_j=None if millijoules is None else millijoules / 1000,
        temperature_c=celsius,
        throttles=None if events is None else _throttles(events),
        lost=silent or pynvml.NVML_ERROR_GPU_IS_LOST in errors,
    )


def _throttles(events: int) -> list[str]:
    return [why for bits, why in _THROTTLES.items() if events & bits]


def _optional(function: Callable[..., T], *arguments: object) -> T | None:
    try:
        return function(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # The second: an older driver.
        return None
