"""Writes settings as TOML."""

import itertools
import os
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
import tomlkit.exceptions

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.paths import make_portable
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor


def as_toml(settings: Settings, folder: Path, *, with_secrets: bool = False) -> str:
    """Return a settings file to be saved in ``folder``."""
    whole = _table(settings, folder)
    shown = whole if with_secrets else _table(Redactor(settings).settings(settings), folder)
    lines = [
        _line(key, value) if value == whole[key] else redacted_lines(key, value)
        for key, value in shown.items()
        if key != "stage"
    ]
    stages = msgspec.to_builtins(list(settings.stage))
    return "\n".join([*lines, "", tomlkit.dumps({"stage": stages})])


def assignment(key: str, value: object) -> str:
    """Return KEY=VALUE, as ``--set`` takes it."""
    try:
        return f"{key}={inline(os.fspath(value) if isinstance(value, os.PathLike) else value)}"
    except (TypeError, ValueError) as error:
        raise InputError(f"The value of {key} has no form in TOML: {error}.") from None


def inline(value: object) -> str:
    array = tomlkit.array()  # Tables in an array are written on one line.
    array.append(value)
    return array.as_string()[1:-1]


def redacted_lines(key: str, value: object) -> str:
    """Return a table with a line for each key. A part that lost a secret is commented out."""
    line = _line(key, value)
    if isinstance(value, dict) and value and ("." not in key or "***" in line):
        parts = {f"{key}.{tomlkit.key(name).as_string()}": part for name, part in value.items()}
        return "\n".join(itertools.starmap(redacted_lines, parts.items()))
    if "***" not in line:
        return line
    return f"# The run did not save the secret in this setting. Fill it in:\n# {line}"


def _line(key: str, value: object) -> str:
    try:
        return f"{key} = {inline(value)}"
    except tomlkit.exceptions.ConvertError:  # JSON has null for these.
        return f"# The run could not save an inf or nan in {key}. Set it again."


def _table(settings: Settings, folder: Path) -> dict[str, Any]:
    table: dict[str, Any] = msgspec.to_builtins(settings)
    make_portable(table, folder)
    return table
