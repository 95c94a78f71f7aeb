"""Readings of the machine. None always means "unavailable"."""

from typing import Literal

from msgspec import Struct

Phase = Literal["loading", "warming", "computing", "scoring", "idle", "recovering"]
COMPUTING_ABOVE = 0.5
"""The utilization above which a GPU counts as computing."""


class GpuReading(Struct, kw_only=True, omit_defaults=True):
    uuid: str
    utilization: float | None = None
    """The share of time in which any kernel ran, from 0 to 1. It is not the load on the SMs."""
    memory_bytes: int | None = None
    power_w: float | None = None
    energy_j: float | None = None
    """A counter, since the driver loaded."""
    temperature_c: float | None = None
    throttles: list[str] | None = None
    lost: bool = False


class NodeReading(Struct):
    """One reading of another machine that runs an engine."""

    gpus: list[GpuReading]
    ram_bytes: int | None
    temp_bytes: int | None


class Gauges(Struct):
    """The engine's own figures for its load, at one moment."""

    running: int
    waiting: int
    kv_cache: float | None = None
    preemptions: int | None = None


class Replica(Struct):
    number: int
    place: str
    gpus: list[str] = []
    """The UUIDs of its GPUs."""
    gpu_names: list[str] = []

    def __str__(self) -> str:
        return f"{self.number} ({self.place})"


class Sample(Struct, kw_only=True, omit_defaults=True):
    t: float
    phase: Phase
    engines: int
    gpus: list[GpuReading]
    holds_a_model: bool | None = None
    """Whether the GPUs have more memory in use than before the engine's start."""
    ram_bytes: int | None = None
    cpu_s: float | None = None
    temp_bytes: int | None = None
    running: int | None = None
    waiting: int | None = None
    kv_cache: float | None = None
    preemptions: int | None = None

    @property
    def utilization(self) -> float | None:
        """The busiest GPU's utilization, so that idle cards beside it do not dilute it."""
        known = [gpu.utilization for gpu in self.gpus if gpu.utilization is not None]
        return max(known) if known and len(known) == len(self.gpus) else None

    @property
    def vram_bytes(self) -> int | None:
        """The memory in use on the fullest GPU."""
        known = [gpu.memory_bytes for gpu in self.gpus if gpu.memory_bytes is not None]
        return max(known) if known and len(known) == len(self.gpus) else None


class Thinned:
    """An even choice of at most ``limit`` samples, however many are added."""

    def __init__(self, limit: int) -> None:
        self.kept: list[Sample] = []
        self.seen = 0
        self._limit = limit
        self._stride = 1

    def add(self, sample: Sample) -> None:
        if self.seen % self._stride == 0:
            self.kept.append(sample)
            if len(self.kept) > self._limit:
                del self.kept[1::2]
                self._stride *= 2
        self.seen += 1


class Usage(Struct, kw_only=True):
    """A summary of samples. Means and shares are weighted by time."""

    duration_s: float = 0.0
    samples: int = 0
    mean_utilization: float | None = None
    computing_share: float | None = None
    least_computing_share: float | None = None
    """That of the GPU which computed least. ``computing_share`` counts any of them."""
    idle_share: float | None = None
    """The share of time in which a model took up the GPU's memory and it was not computing."""
    throttled_share: float | None = None
    energy_j: float | None = None
    peak_power_w: float | None = None
    peak_temperature_c: float | None = None
    peak_vram_bytes: int | None = None
    end_vram_bytes: int | None = None
    peak_ram_bytes: int | None = None
    end_ram_bytes: int | None = None
    mean_cpu_cores: float | None = None
    peak_temp_bytes: int | None = None
    utilization_by_gpu: dict[str, float | None] = {}
