"""batchgpu run"""

import gc
from typing import Any

from pytest_batchgpu.night.job import run_job
from pytest_batchgpu.night.options import JobOptions


def main(**options: Any) -> int:
    # At its default of 700, the collector spends a tenth of the CPU on the requests in flight.
    gc.set_threshold(50_000)
    return run_job(JobOptions(**options)).exit_status
