"""Refuses an NVIDIA driver that is too old for the engine's build, before minutes of loading."""

import functools
import os
import shutil
import subprocess
import sys

from pytest_batchgpu.engines.devices import uses_local_gpus
from pytest_batchgpu.engines.table import engine_kind
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.settings.schema import Settings

_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
"""For each major version of CUDA."""
_ASK = """
import ctypes, importlib.util, os, runpy
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
print(runpy.run_path(os.path.join(folder, "version.py"))["cuda"].split(".")[0], flush=True)
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value // 1000)
"""
"""Prints the CUDA that torch was built for, without the seconds that importing it takes.

Then it prints the CUDA that the driver's library offers, which NVIDIA's forward compatibility
package makes newer than the driver's own.
"""


def refuse_an_old_driver(settings: Settings, machine: GpuInfo) -> None:
    driver = (machine.driver or "").partition(".")[0]
    is_on_torch = {"vllm", "torch"} & set(engine_kind(str(settings.engine)).packages)
    if not (machine.gpus and driver.isdecimal() and is_on_torch and uses_local_gpus(settings)):
        return
    bridged = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() in ("1", "true")
    if bridged or not settings.gpus_per_replica or int(driver) >= max(_OLDEST_DRIVER.values()):
        return
    built_for, offered = _cuda_versions(settings.engine_python or sys.executable)
    if offered < built_for and int(driver) < (needed := _OLDEST_DRIVER.get(built_for, 0)):
        raise InputError(
            f"The {settings.engine} engine is built for CUDA {built_for}, which needs NVIDIA driver"
            f" {needed} or newer, and this machine has {machine.driver}. Update the driver, or"
            " install a build for an older CUDA."
        )


@functools.cache
def _cuda_versions(python: str) -> tuple[int, int]:
    """Return the two major versions that ``_ASK`` prints, with 0 for any that it could not."""
    if not shutil.which(python):
        return 0, 0
    asked = subprocess.run([python, "-c", _ASK], stdin=subprocess.DEVNULL, capture_output=True)
    built_for, offered, *_ = [int(word) for word in asked.stdout.split() if word.isdigit()] + [0, 0]
    return built_for, offered
