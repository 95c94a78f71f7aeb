"""Lets the requests choose among a running server's models, such as a base and its adapters."""

import contextlib
from collections.abc import Collection

import uvloop
from msgspec import structs

from pytest_batchgpu.engines.http.endpoint import Endpoint
from pytest_batchgpu.engines.openai import OpenAIEngine
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import api_key


def with_a_listed_model(named: Collection[str], settings: Settings) -> Settings:
    """Set ``model`` to the only one that the requests name, if the server lists that."""
    if settings.model or len(named) != 1 or not settings.urls:
        return settings
    [name] = named
    url = settings.urls[0]
    server = OpenAIEngine(settings, Endpoint(url, api_key(settings, url)))
    with contextlib.suppress(EngineError):  # The engine's start reports that.
        if uvloop.run(server.list_models()).keys() & {name, f"{name}:latest"}:
            return structs.replace(settings, model=name)
    return settings
