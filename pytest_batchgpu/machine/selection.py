"""The GPUs that the sampler reads: the engine's own, so that a neighbour's work is not credited."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pytest_batchgpu.evidence.samples import GpuReading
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
