"""One thread that samples for the whole session, and one test's view of it."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from pytest_batchgpu.errors import SaveError
from pytest_batchgpu.evidence.samples import Gauges, GpuReading, NodeReading, Phase, Sample, Usage
from pytest_batchgpu.machine.host import Host, HostReading
from pytest_batchgpu.machine.measurement import Measurement
from pytest_batchgpu.machine.nvml import Gpu, Nvml


class GpuSelection:
    def __init__(self, nvml: Nvml, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        self.holds_a_model: Callable[[Sequence[GpuReading]], bool | None] = lambda _: None
        """Tells from the readings whether an engine's memory is on them. None if it cannot."""
        self._nvml = nvml
        self._widened = False

    def read(self) -> list[GpuReading]:
        return self._nvml.read(None if self._widened else self.gpus)

    @contextmanager
    def widened(self) -> Iterator[None]:
        """Read every visible GPU, for a test that does its own work on them."""
        self._widened = True
        try:
            yield
        finally:
            self._widened = False


class Watched(Protocol):
    @property
    def process_ids(self) -> list[int]: ...
    @property
    def gauges(self) -> Gauges | None: ...
    @property
    def remote(self) -> Sequence[NodeReading]: ...


class Sampler:
    """Reads the GPUs, the engines' processes and their gauges, and hands each sample to listeners.

    Its thread samples at an interval. A phase or a measurement also takes one sample at each end,
    so even a short step has readings.
    """

    def __init__(self, selection: GpuSelection, host: Host, interval_s: float) -> None:
        self.selection = selection
        self.origin = time.monotonic()
        """Samples and records both count their seconds from here."""
        self.engines: list[Watched] = []
        """The running engines, whose processes and gauges are sampled."""
        self.lost_gpu: str | None = None
        self.failure: SaveError | None = None
        self._host = host
        self._phases: list[Phase] = []
        self._listeners: list[Callable[[Sample], None]] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[interval_s], daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.monotonic() - self.origin

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Label the block's samples. The outermost label wins, so a warm-up stays "warming"."""
        self.take()
        self._phases.append(phase)
        try:
            yield
        finally:
            self.take()
            self._phases.remove(phase)

    @contextmanager
    def listening(self, listener: Callable[[Sample], None]) -> Iterator[None]:
        """Pass the block's samples to ``listener``. One is taken at each end, however short."""
        with self._lock:
            self._listeners.append(listener)
        self.take(thorough=True)
        try:
            yield
        finally:
            self.take(thorough=True)
            with self._lock:
                self._listeners.remove(listener)

    @contextmanager
    def measure(self) -> Iterator[Measurement]:
        measurement = Measurement()
        with self.listening(measurement.add):
            yield measurement

    def take(self, *, thorough: bool = False) -> None:
        with self._lock:
            engines = list(self.engines)
            roots = [pid for engine in engines for pid in engine.process_ids]
            host = self._host.read(roots, thorough=thorough)
            nodes = [reading for engine in engines for reading in engine.remote]
            if nodes:
                ram = _total([node.ram_bytes for node in nodes])
                temp = _total([node.temp_bytes for node in nodes])
                host = HostReading(ram, None, temp)
            gauges = next((engine.gauges for engine in engines if engine.gauges), None)
            gpus = self.selection.read()
            sample = Sample(
                t=round(self.now(), 4),
                phase=self._phases[0] if self._phases else "idle",
                engines=len(engines),
                gpus=gpus + [gpu for node in nodes for gpu in node.gpus],
                holds_a_model=self.selection.holds_a_model(gpus),
                ram_bytes=host.ram_bytes,
                cpu_s=host.cpu_s,
                temp_bytes=host.temp_bytes,
                running=gauges.running if gauges else None,
                waiting=gauges.waiting if gauges else None,
                kv_cache=gauges.kv_cache if gauges else None,
                preemptions=gauges.preemptions if gauges else None,
            )
            self.lost_gpu = self.lost_gpu or next((g.uuid for g in sample.gpus if g.lost), None)
            for listener in self._listeners:
                try:
                    listener(sample)
                except SaveError as error:  # The run has to hear of it, and not this thread.
                    self.failure = error

    def close(self) -> None:
        self._closing.set()
        self._thread.join(5)

    def _run(self, interval_s: float) -> None:
        while not self._closing.wait(interval_s - self.now() % interval_s):
            self.take()


def _total(values: Sequence[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


class GpuSampler:
    """What the ``gpu_sampler`` fixture gives a test."""

    def __init__(self, sampler: Sampler, measurement: Measurement) -> None:
        self._sampler = sampler
        self._measurement = measurement

    @property
    def samples(self) -> list[Sample]:
        """This test's samples, up to now."""
        self._sampler.take()
        return list(self._measurement.samples)

    @property
    def summary(self) -> Usage:
        """This test's figures up to now, weighted by time."""
        self._sampler.take()
        return self._measurement.summary

    @contextmanager
    def measure(self) -> Iterator[Measurement]:
        """Measure a ``with`` block. The result has its own ``samples`` and ``summary``."""
        with self._sampler.measure() as measurement:
            yield measurement
