"""Ends any wait for an engine when the run must not go on."""

import time
from collections.abc import Callable

from pytest_batchgpu import units
from pytest_batchgpu.errors import EngineError, OutOfTime
from pytest_batchgpu.machine.sampler import Sampler


class Watchdog:
    def __init__(self, sampler: Sampler, on_check: Callable[[], None]) -> None:
        self._sampler = sampler
        self._on_check = on_check
        self._budget_s: float | None = None
        self._began = 0.0

    def limit_time(self, budget_s: float | None, began: float) -> None:
        self._budget_s = budget_s
        self._began = began

    def spare_s(self) -> float:
        """Return as long again as the run has taken, or half of what its time budget has left."""
        taken_s = time.monotonic() - self._began
        return min(taken_s, (self._budget_s - taken_s) / 2) if self._budget_s else taken_s

    def check(self) -> None:
        """Raise if a GPU was lost, a sample could not be saved, or the time is up."""
        self._on_check()
        if self._sampler.lost_gpu:
            raise EngineError(
                f"The GPU {self._sampler.lost_gpu} was lost. See dmesg for its Xid error."
            )
        if self._sampler.failure:
            raise self._sampler.failure
        if self._budget_s and time.monotonic() > self._began + self._budget_s:
            raise OutOfTime(
                f"The run overstayed its time_budget of {units.duration(self._budget_s)}."
            )
