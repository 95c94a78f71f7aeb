"""Finds the keys and passwords of a run, so that nothing it writes holds one."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Settings

_KEY_VARIABLES = ("BATCHGPU_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")
_NAME = r"(?:api[-_]?keys?|token|password|secret)"
_IN_COMMAND = re.compile(rf"(?i)(?:-[\w-]*{_NAME}[= ]+|{_NAME}=)['\"]?([^\s'\"&]+)")
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_SHORTEST = 6
"""Hiding a shorter secret everywhere would garble ordinary words, such as the key "EMPTY"."""


def api_key(settings: Settings) -> str | None:
    if settings.api_key_env and not os.environ.get(settings.api_key_env):
        raise InputError("The variable that api_key_env names is not set. Export the key in it.")
    for name in [settings.api_key_env] if settings.api_key_env else _KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds characters that no API key has. Export it again.")
            return key
    return None


class Redactor:
    """Replaces the run's secrets with ``***``."""

    def __init__(self, settings: Settings) -> None:
        found = {secret for secret in _secrets(settings) if len(secret) >= _SHORTEST}
        self._secrets = sorted(found, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def file(self, path: Path) -> None:
        """Engines log their own arguments, keys included."""
        if self._secrets and (text := path.read_text(errors="replace")) != self(text):
            path.write_text(self(text))

    def settings(self, settings: Settings) -> Settings:
        table = msgspec.to_builtins(settings)
        for key in table.keys() & {"url", "engine_command", "engine_args", "job", "sampling"}:
            table[key] = self._walk(key, table[key])
        return msgspec.convert(table, Settings)

    def arguments(self, arguments: Iterable[str]) -> list[str]:
        return [self._walk("", argument) for argument in arguments]

    def _walk(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._walk(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._walk(name, item) for item in value]
        if not isinstance(value, str):
            return value
        return "***" if _is_secret(name) else _IN_URL.sub("://***@", self(value))


def _is_secret(name: str) -> bool:
    return re.search(rf"(?i){_NAME}$", name) is not None


def _secrets(settings: Settings) -> Iterator[str]:
    for name in (*_KEY_VARIABLES, "HF_TOKEN", settings.api_key_env or ""):
        yield os.environ.get(name, "").strip()
    for name, value in settings.engine_args.items():
        if _is_secret(name):
            yield from map(str, value if isinstance(value, list) else [value])
    for command in (*settings.urls, settings.engine_command, settings.job.command):
        text = " ".join(command) if isinstance(command, list) else command or ""
        for secret in _IN_COMMAND.findall(text) + _IN_URL.findall(text):
            yield from (secret, unquote(secret))
