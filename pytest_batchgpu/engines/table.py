"""The table of engines. pytest reads it on every run, so an engine is imported only when built."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_batchgpu import extensions
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.engine_names import DEFAULT_ENGINE, SERVER_ENGINE
from pytest_batchgpu.text import did_you_mean

if TYPE_CHECKING:
    from pytest_batchgpu.engines.base import Engine, EngineSetup
    from pytest_batchgpu.routes.exchange import Body


@dataclass(frozen=True)
class EngineKind:
    """One value of the ``engine`` setting."""

    build: Callable[[EngineSetup], Engine]
    """Makes one replica, without starting it."""
    packages: tuple[str, ...] = ()
    """The modules that the engine's Python has to have."""
    extra: str | None = None
    """The extra of pytest-batchgpu that installs them."""
    local: bool = True
    """Whether it runs the model on this machine. If not, no GPU is locked or sampled for it."""
    options: type | None = None
    """A dataclass for the engine's own settings, the table ``[extensions.NAME]``."""
    gpus_from_args: bool = False
    """It uses the first visible GPUs, as many as the parallel sizes in ``engine_args`` say.

    For any other engine, the GPUs on which memory appears during its start count as its own.
    """
    all_routes: bool = False
    """It takes requests with a ``url``, such as embeddings, as a ``ServerEngine`` does."""
    text_only: bool = False
    """It would leave a message's images out."""
    vet: Callable[[Body], object] | None = None
    """Raises ValueError, with the cause, for a request that the engine could not answer."""


def _lazy(target: str, **keywords: object) -> Callable[[EngineSetup], Engine]:
    """Return a ``build`` that imports ``module:name`` from this package when it is called."""
    return lambda setup: pkgutil.resolve_name(f"{__package__}.{target}")(setup, **keywords)


def _fields_of(worker: str) -> Callable[[Body], object]:
    """Return a ``vet`` that goes by a worker's table in workers/channel.py."""

    def vet(body: Body) -> object:
        from pytest_batchgpu.engines.workers import channel

        return channel.options_of(body, getattr(channel, worker))

    return vet


ENGINES = {
    DEFAULT_ENGINE: EngineKind(
        _lazy("vllm:offline"),
        ("vllm",),
        "vllm",
        gpus_from_args=True,
        all_routes=True,
        vet=_fields_of("VLLM"),
    ),
    "vllm-serve": EngineKind(
        _lazy("vllm:serve"), ("vllm",), "vllm", gpus_from_args=True, all_routes=True
    ),
    SERVER_ENGINE: EngineKind(_lazy("server:attach_or_launch"), all_routes=True),
    "transformers": EngineKind(
        _lazy("offline:OfflineEngine", worker="transformers_worker.py"),
        ("torch", "transformers"),
        "cpu",
        gpus_from_args=True,
        text_only=True,
        vet=_fields_of("TRANSFORMERS"),
    ),
}
ENGINE_HELP = f"{', '.join(ENGINES)}, or a package's own (default: {DEFAULT_ENGINE})"


def engine_kind(name: str) -> EngineKind:
    """Return the built-in engine of that name, or else the one that another package adds."""
    if name in ENGINES:
        return ENGINES[name]
    if name in extensions.installed("engines"):
        return extensions.load("engines", name, EngineKind)
    hint = did_you_mean(name, [*ENGINES, *extensions.installed("engines")])
    raise InputError(f"The setting engine cannot be {name!r}. {hint}")
