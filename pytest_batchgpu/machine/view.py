"""One test's view of the session's sampler."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_batchgpu.evidence.samples import Sample, Usage
from pytest_batchgpu.machine.measurement import Measurement
from pytest_batchgpu.machine.sampler import Sampler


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
