"""Chooses the engine and the model that the settings leave open."""

import importlib.util
import shutil

from msgspec import structs

from pytest_batchgpu.engines.devices import named_arguments, planned_devices, uses_this_machine
from pytest_batchgpu.engines.driver import refuse_an_old_driver
from pytest_batchgpu.engines.factory import with_an_engine
from pytest_batchgpu.engines.table import engine_kind
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.settings.schema import Settings

_MODELS = [
    (22 * 2**30, "Qwen/Qwen2.5-7B-Instruct"),
    (6 * 2**30, "Qwen/Qwen2.5-1.5B-Instruct"),
    (0, "Qwen/Qwen2.5-0.5B-Instruct"),
]


def resolve(settings: Settings, machine: GpuInfo) -> Settings:
    """Return settings that name a model, and an engine which can be started here."""
    settings = with_an_engine(settings)
    planned_devices(settings, machine.gpus)  # It refuses replicas that do not fit.
    if settings.url or settings.engine_command:
        return settings
    if settings.ray_address:  # What this machine has says nothing about the cluster's.
        if settings.model is None:
            raise InputError("ray_address needs a model. Pass --gpu-model.")
        return settings
    if settings.model is None and uses_this_machine(settings):
        settings = _with_a_model(settings, machine)
    _require_packages(settings)
    refuse_an_old_driver(settings, machine)
    return settings


def _require_packages(settings: Settings) -> None:
    if settings.engine_python and not shutil.which(settings.engine_python):
        raise InputError(
            f"engine_python is {settings.engine_python}, which is not a program."
            " Name the python of the engine's environment."
        )
    kind = engine_kind(str(settings.engine))
    if not settings.engine_python and not all(map(importlib.util.find_spec, kind.packages)):
        source = f"pytest-batchgpu with its [{kind.extra}] extra" if kind.extra else "what it needs"
        raise InputError(
            f"The {settings.engine} engine needs {' and '.join(kind.packages)}, which this Python"
            f" lacks. Install {source}, set engine_python, or choose another --gpu-engine."
        )


def _with_a_model(settings: Settings, machine: GpuInfo) -> Settings:
    if not machine.gpus:
        if machine.problem:
            cause = f"the NVIDIA driver does not work ({machine.problem})"
        elif machine.driver:
            cause = "no GPU is visible (see CUDA_VISIBLE_DEVICES)"
        else:
            cause = "this machine has no NVIDIA driver"
        raise InputError(
            f"No model is set, and none can be chosen because {cause}. Pass --gpu-url, or"
            " --gpu-model and --gpu-engine. A configured run, or one in CI, never falls back to"
            " the demo; pytest --gpu-demo runs it on purpose."
        )
    memory = machine.gpus[0].memory_bytes or 0
    model = next(name for least, name in _MODELS if memory >= least)
    arguments = settings.engine_args
    if "max_model_len" not in named_arguments(settings):
        arguments = {"max_model_len": 4096, **arguments}
    return structs.replace(settings, model=model, engine_args=arguments)
