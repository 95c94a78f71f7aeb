"""vLLM by its two routes: its Python engine in a worker, and ``vllm serve`` on loopback."""

import ast
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from pytest_batchgpu.engines.base import EngineSetup
from pytest_batchgpu.engines.devices import named_arguments
from pytest_batchgpu.engines.offline import OfflineEngine
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.engines.server import ServerEngine
from pytest_batchgpu.machine.child import Child
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import api_key

_AS_MUCH_AS_FITS = -1
_DTYPE = re.compile(r"\bdtype=torch\.(\w+)")
_DEFAULTS = re.compile(r"sampling parameters have been overridden by .*?: `(\{.*?\})`")
_REWORDED = "--generation-config vllm"
"""Other versions word that warning otherwise, and all of them give this advice."""
_CONTEXT_REDUCED = re.compile(r"max_model_len(?:: reduced)? from (\d+) to \d+")


class _Offline(OfflineEngine):
    async def start(self) -> EngineInfo:
        return _with_the_log(await super().start(), self._child)


class _Server(ServerEngine):
    async def start(self) -> EngineInfo:
        info = _with_the_log(await super().start(), self._child)
        info.defaults = _defaults_in(self._child.log_text() if self._child else "")
        return info


def _defaults_in(log: str) -> dict[str, Any] | None:
    """A server warns of the model's own defaults, if it has any. A quiet log shows nothing."""
    if found := _DEFAULTS.search(log):
        with contextlib.suppress(ValueError, SyntaxError):
            return dict(ast.literal_eval(found[1]))
        return None
    return {} if _DTYPE.search(log) and _REWORDED not in log else None


def offline(setup: EngineSetup) -> OfflineEngine | ServerEngine:
    if named_arguments(setup.settings).get("data_parallel_size", 1) != 1:
        return serve(setup)  # vllm.LLM refuses data parallelism.
    return _Offline(replace(setup, settings=_fitted(setup.settings)), "vllm_worker.py")


def serve(setup: EngineSetup) -> ServerEngine:
    settings = _fitted(setup.settings)
    spawn = setup.spawn
    python = settings.engine_python or sys.executable
    serve = [python, "-m", "vllm.entrypoints.cli.main", "serve", str(settings.model)]
    command = [*serve, *_flags(settings), "--host", "127.0.0.1", "--port"]

    # The key travels in the environment: every user of a machine can read a command line.
    if key := named_arguments(settings).get("api_key", api_key(settings)):
        spawn = replace(spawn, env={**spawn.env, "VLLM_API_KEY": str(key)})
    served = named_arguments(settings).get("served_model_name", settings.model)
    settings = structs.replace(settings, model=served[0] if isinstance(served, list) else served)
    setup = replace(setup, settings=settings, spawn=spawn)
    return _Server(setup, lambda port: [*command, str(port)], key=key)


def _fitted(settings: Settings) -> Settings:
    """Unless a context is given, ask for the longest that fits. vLLM would refuse to start."""
    if named_arguments(settings).keys() & {"max_model_len", "config"}:
        return settings
    arguments = {**settings.engine_args, "max_model_len": _AS_MUCH_AS_FITS}
    return structs.replace(settings, engine_args=arguments)


def _with_the_log(info: EngineInfo, child: Child | None) -> EngineInfo:
    """Add what only vLLM's log says: its dtype, and whether it shortened the context."""
    log = child.log_text() if child else ""
    if found := _DTYPE.search(log):
        info.dtype = info.dtype or found[1]
    if info.context_limit and (found := _CONTEXT_REDUCED.search(log)):
        info.notes.append(
            f"The model's context of {int(found[1]):,} tokens does not fit the GPU, so it was cut"
            f" to {info.context_limit:,}. To choose it yourself, set engine_args.max_model_len."
        )
    return info


def _flags(settings: Settings) -> Iterator[str]:
    for name, value in settings.engine_args.items():
        flag = name.lstrip("-").replace("_", "-")
        if flag in ("api-key", "device"):  # A build of vLLM has only one device.
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"
