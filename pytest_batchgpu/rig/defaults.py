"""Chooses the engine and the model that the settings leave open."""

import importlib.util
import ipaddress
import os
import shutil
from urllib.parse import urlsplit

from msgspec import structs

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Job, Settings, StageSettings
from pytest_batchgpu.telemetry.nvml import GpuInfo

DEMO = Settings(
    engine="transformers",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    dataset="practice",
    max_tokens=32,
    context_limit=384,
    stage=(
        StageSettings(records=8, batch_size=4),
        StageSettings(records=16, batch_size=8),
        StageSettings(records=16, batch_size=12, rehearse=True),
        StageSettings(records=32, batch_size=12, reference_batch_size=8),
    ),
    job=Job(schedules=4),
)
_MODELS = [
    (22 * 2**30, "Qwen/Qwen2.5-7B-Instruct"),
    (6 * 2**30, "Qwen/Qwen2.5-1.5B-Instruct"),
    (0, "Qwen/Qwen2.5-0.5B-Instruct"),
]
_NEEDS = {
    "vllm": (["vllm"], "vllm"),
    "vllm-serve": (["vllm"], "vllm"),
    "transformers": (["torch", "transformers"], "cpu"),
}


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def falls_back_to_demo(settings: Settings, machine: GpuInfo) -> bool:
    configured = structs.replace(settings, out=None) != Settings()
    return not (configured or machine.has_driver or in_ci())


def resolve(settings: Settings, machine: GpuInfo) -> Settings:
    """Settings that name an engine which can be started here, and its model."""
    if settings.url or settings.engine_command:
        return structs.replace(settings, engine="openai")
    if settings.ray_address:  # What this machine has says nothing about the cluster's.
        if settings.model is None:
            raise InputError("ray_address needs a model. Pass --gpu-model.")
        return structs.replace(settings, engine=settings.engine or "vllm")
    if settings.model is None:
        settings = _with_a_model(settings, machine)
    settings = structs.replace(settings, engine=settings.engine or "vllm")
    if settings.engine_python and not shutil.which(settings.engine_python):
        raise InputError(
            f"engine_python is {settings.engine_python}, which is not a program."
            " Name the python of the engine's environment."
        )
    modules, extra = _NEEDS[str(settings.engine)]
    if not settings.engine_python and not all(map(importlib.util.find_spec, modules)):
        raise InputError(
            f"The {settings.engine} engine needs {' and '.join(modules)}, which this Python lacks."
            f" Install pytest-batchgpu with its [{extra}] extra, set engine_python, or choose"
            " another --gpu-engine."
        )
    return settings


def uses_this_machine(settings: Settings) -> bool:
    if not settings.urls:
        return not settings.ray_address
    if settings.server_is_local is not None:
        return settings.server_is_local
    return all(_is_loopback(urlsplit(url).hostname or "") for url in settings.urls)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def uses_local_gpus(settings: Settings) -> bool:
    return uses_this_machine(settings) and settings.engine_args.get("device") != "cpu"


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
            " the demo; --gpu-demo runs it on purpose."
        )
    memory = machine.gpus[0].memory_bytes or 0
    model = next(name for least, name in _MODELS if memory >= least)
    arguments = {"max_model_len": 4096, **settings.engine_args}
    return structs.replace(settings, model=model, engine_args=arguments)
