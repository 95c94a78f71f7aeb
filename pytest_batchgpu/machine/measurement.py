"""Sums up samples as they arrive, so that hours of them need little memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from pytest_batchgpu.evidence.samples import COMPUTING_ABOVE, Sample, Thinned, Usage

MAX_KEPT = 20_000
_LEAST_COVERAGE = 0.9
"""A figure that was readable for less of the time than this is unavailable."""


class _Series:
    """Each value stands for the time since the sample before it."""

    def __init__(self) -> None:
        self.seconds = self.area = 0.0
        self.peak = -math.inf
        self.first: float | None = None
        self.last = 0.0

    def add(self, value: float, seconds: float) -> None:
        self.seconds += seconds
        self.area += value * seconds
        self.peak = max(self.peak, value)
        self.first = value if self.first is None else self.first
        self.last = value


class Measurement:
    """The samples of a stretch of time, and their summary."""

    def __init__(self) -> None:
        self._thinned = Thinned(MAX_KEPT)
        self.samples = self._thinned.kept
        """Thinned evenly past 20,000. The summary still counts every one."""
        self._series: defaultdict[str, _Series] = defaultdict(_Series)
        self._seconds = 0.0
        self._previous: Sample | None = None

    def add(self, sample: Sample) -> None:
        seconds = sample.t - self._previous.t if self._previous else 0.0
        self._seconds += seconds
        self._previous = sample
        for name, value in _figures(sample).items():
            if value is not None:
                self._series[name].add(value, seconds)
        self._thinned.add(sample)

    @property
    def summary(self) -> Usage:
        def of(name: str, read: Callable[[_Series], float]) -> float | None:
            series = self._series.get(name)
            covered = series and series.seconds >= _LEAST_COVERAGE * self._seconds
            return read(series) if series and covered else None

        def peak(name: str) -> float | None:
            return of(name, lambda series: series.peak)

        def mean(name: str) -> float | None:
            return of(name, lambda s: s.area / s.seconds if s.seconds else s.last)

        def growth(name: str) -> float | None:
            return of(name, lambda series: series.last - (series.first or 0))

        cpu_s = growth("cpu")
        uuids = [gpu.uuid for gpu in self._previous.gpus] if self._previous else []
        energy_j = _over(math.fsum, (growth(f"{uuid} energy") for uuid in uuids))
        return Usage(
            duration_s=self._seconds,
            samples=self._thinned.seen,
            mean_utilization=mean("utilization"),
            computing_share=mean("computing"),
            least_computing_share=_over(min, (mean(f"{uuid} computing") for uuid in uuids)),
            idle_share=mean("idle"),
            throttled_share=mean("throttled"),
            # The counter moves in steps, so a short stretch can show no change. That is not zero.
            energy_j=energy_j or of("power", lambda series: series.area) or None,
            peak_power_w=peak("power"),
            peak_temperature_c=peak("temperature"),
            peak_vram_bytes=_whole(peak("vram")),
            end_vram_bytes=_whole(of("vram", lambda series: series.last)),
            peak_ram_bytes=_whole(peak("ram")),
            end_ram_bytes=_whole(of("ram", lambda series: series.last)),
            mean_cpu_cores=cpu_s / self._seconds if cpu_s is not None and self._seconds else None,
            peak_temp_bytes=_whole(peak("temp")),
            utilization_by_gpu={uuid: mean(uuid) for uuid in uuids},
        )


def _figures(sample: Sample) -> dict[str, float | None]:
    gpus = sample.gpus
    busy = sample.utilization
    holding = sample.holds_a_model
    if holding is None:  # The memory before the engine is unknown, so the load is left out.
        holding = sample.phase != "loading" and sample.engines > 0
    return {
        **{gpu.uuid: gpu.utilization for gpu in gpus},
        **{f"{gpu.uuid} computing": _computes(gpu.utilization) for gpu in gpus},
        **{f"{gpu.uuid} energy": gpu.energy_j for gpu in gpus},
        "utilization": busy,
        "computing": _computes(busy),
        "idle": None if busy is None else holding and busy <= COMPUTING_ABOVE,
        "throttled": _over(max, (None if g.throttles is None else bool(g.throttles) for g in gpus)),
        "power": _over(math.fsum, (gpu.power_w for gpu in gpus)),
        "temperature": _over(max, (gpu.temperature_c for gpu in gpus)),
        "vram": sample.vram_bytes,
        "ram": sample.ram_bytes,
        "cpu": sample.cpu_s,
        "temp": sample.temp_bytes,
    }


def _computes(utilization: float | None) -> bool | None:
    return None if utilization is None else utilization > COMPUTING_ABOVE


def _over(
    combine: Callable[[list[float]], float], readings: Iterable[float | None]
) -> float | None:
    """One figure for all the GPUs, unless one of them has no reading."""
    values = list(readings)
    known = [value for value in values if value is not None]
    return combine(known) if known and len(known) == len(values) else None


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)
