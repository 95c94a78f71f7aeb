"""Decides where requests go that name their own models, as those for LoRA adapters do."""

from collections.abc import Collection

from msgspec import structs

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import abbreviate


def uses_per_request_models(named: Collection[str], settings: Settings) -> bool:
    """Whether each request goes to the model that it names, and not all to one.

    With adapters, the ``model`` setting only names the weights under them.
    """
    adapters = str([value for name, value in settings.engine_args.items() if "lora" in name])
    names_one = any(f"{name}=" in adapters or f'"{name}"' in adapters for name in named)
    return names_one or (len(named) > 1 and settings.model is None)


def with_one_of(named: Collection[str], settings: Settings) -> Settings:
    """Name a model for the engine's start, and for any request that names none."""
    return structs.replace(settings, model=settings.model or min(named, default=None))


def refuse_unless_served(named: Collection[str], served: Collection[str]) -> None:
    if absent := sorted(set(named) - set(served)):
        raise InputError(
            f"The requests name {abbreviate(absent)}, and the engine serves"
            f" {abbreviate(sorted(served)) or 'only one model'}. Serve them all, or correct the"
            " names. Where there are no adapters, setting model sends every request to one."
        )
