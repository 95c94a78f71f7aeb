"""Makes one engine of the kind that the settings ask for."""

import os
from dataclasses import replace

from msgspec import structs

from pytest_batchgpu.engines.abilities import Abilities
from pytest_batchgpu.engines.base import Engine, EngineSetup
from pytest_batchgpu.engines.outside import build_outside
from pytest_batchgpu.engines.table import ENGINES, engine_kind
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.settings.engine_names import DEFAULT_ENGINE, SERVER_ENGINE
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.validate import extension_options

_QUIET_AND_LOCAL = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def with_an_engine(settings: Settings) -> Settings:
    """Fill in the engine that the settings imply, and refuse a wrong one or wrong options."""
    implied = SERVER_ENGINE if settings.url or settings.engine_command else DEFAULT_ENGINE
    name = settings.engine or implied
    extension_options(settings, name, engine_kind(name).options)
    settings = structs.replace(settings, engine=name)
    if settings.scoring.schema and not Abilities(settings).takes_a_schema:
        return settings.without_sending_the_schema()
    return settings


def make_engine(settings: Settings, spawn: SpawnOptions) -> Engine:
    """Build one replica of ``settings.engine``, with its usage reporting turned off."""
    env = {name: os.environ.get(name, value) for name, value in _QUIET_AND_LOCAL.items()}
    if settings.engine_python and (tools := os.path.dirname(settings.engine_python)):  # noqa: PTH120
        # vLLM calls tools of its own environment, such as ninja, by name.
        env["PATH"] = os.pathsep.join([tools, os.environ.get("PATH", os.defpath)])
    spawn = replace(spawn, env={**env, **spawn.env}, secrets=Redactor(settings).secrets)
    name = str(settings.engine)
    kind = engine_kind(name)
    setup = EngineSetup(settings, spawn, extension_options(settings, name, kind.options))
    return kind.build(setup) if name in ENGINES else build_outside(kind, setup)
