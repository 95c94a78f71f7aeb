"""Finds the settings file, lays command-line values over it, and detects CI."""

import contextlib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import read_text
from pytest_batchgpu.files.nested import TOO_DEEP, is_too_deep
from pytest_batchgpu.settings.engine_names import SERVER_ENGINE
from pytest_batchgpu.settings.paths import anchor, expand_home
from pytest_batchgpu.settings.schema import DEFAULT_STAGES, Candidate, Settings
from pytest_batchgpu.settings.validate import validate, wants_text


def load_settings(
    file: Path | None,
    options: Mapping[str, object],
    assignments: Iterable[str] = (),
    *,
    search_from: Path | None = None,
    base: Settings | None = None,
) -> Settings:
    """Merge ``base``, the file, the named ``options`` and KEY=VALUE ``assignments``, in that order.

    Without a ``file``, it reads the nearest pyproject.toml that has our table, from
    ``search_from`` up.
    """
    if file is None and search_from:
        file = pyproject_with_settings(search_from)
    table = _read_file(file) if file else {}
    table = (_table_of(base) if base else {}) | table
    given = {key: value for key, value in options.items() if value is not None}
    return _with(_making_room_for(given, table) | given, assignments)


def paths_in_settings(
    file: Path | None,
    options: Mapping[str, object],
    assignments: Iterable[str],
    *,
    search_from: Path | None,
) -> dict[str, Path]:
    """Return the paths that the keys of ``options`` are set to, however wrong the rest may be."""
    table: dict[str, Any] = {}
    with contextlib.suppress(InputError):
        if file := file or (search_from and pyproject_with_settings(search_from)):
            table = _read_file(file)
    table |= {key: value for key, value in options.items() if value is not None}
    for key, _, text in (assignment.partition("=") for assignment in assignments):
        table[key.strip()] = _value(key.strip(), text)
    expand_home(table)
    found = {key: table.get(key) for key in options}
    return {key: Path(path).resolve() for key, path in found.items() if path and type(path) is str}


def settings_of(candidate: Candidate, reference: Settings) -> Settings:
    """Lay a candidate's engine settings over the reference's. Tables are merged, key by key."""
    given = msgspec.to_builtins(candidate)
    for key in ("name", "batch_size"):
        given.pop(key, None)
    table = _making_room_for(given, _table_of(reference))
    for key in given.keys() & table.keys() & {"engine_args", "extensions"}:
        given[key] = table[key] | given[key]
    return _with(table | given, ())


def _making_room_for(given: Mapping[str, object], table: dict[str, Any]) -> dict[str, Any]:
    """Leave out of ``table`` its way to reach a model, if another is ``given``."""
    gone: set[str] = set()
    if given.keys() & {"url", "engine_command"}:
        gone = {"engine", "url", "engine_command", "engine_args"}
    if given.get("engine", SERVER_ENGINE) != SERVER_ENGINE:
        gone |= {"url", "engine_command"}
    return {key: value for key, value in table.items() if key not in gone}


def override(settings: Settings, assignments: Iterable[str]) -> Settings:
    return _with(_table_of(settings), assignments)


def _table_of(settings: Settings) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


def _with(table: dict[str, Any], assignments: Iterable[str]) -> Settings:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not (equals and key):
            raise InputError(f"Cannot set {key!r}. Write KEY=VALUE, such as gates.max_p99=90s.")
        _assign(table, key, _value(key, text))
    if is_too_deep(table):
        raise InputError(f"The settings are {TOO_DEEP}. Flatten them.")
    expand_home(table)
    return validate(table)


def _value(key: str, text: str) -> object:
    """A TOML value if it reads as one, and otherwise the text itself."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    return text if wants_text(key) and not isinstance(value, str) else value


def _assign(table: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    node: Any = table
    if parents[:1] == ["stage"]:
        stages = table.setdefault("stage", list(msgspec.to_builtins(DEFAULT_STAGES)))
        stages = stages if isinstance(stages, list) else []
        if len(parents) != 2 or parents[1] not in [str(n + 1) for n in range(len(stages))]:
            raise InputError(
                f"Cannot set {key}. Name a stage from 1 to {len(stages)}: stage.1.{last}=..."
            )
        node = stages[int(parents[1]) - 1]
        parents = []
    for name in parents:
        node = node.setdefault(name, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict):
        raise InputError(f"Cannot set {key}: {key.rpartition('.')[0]} is not a table.")
    node[last] = value


def pyproject_with_settings(start: Path) -> Path | None:
    """Find the nearest pyproject.toml with a ``[tool.batchgpu]`` table, from ``start`` up."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((f for f in files if f.is_file() and _our_table(_read_toml(f)) is not None), None)


def _read_file(file: Path) -> dict[str, Any]:
    document = _read_toml(file)
    if not document:
        raise InputError(f"{file} holds no settings. Fill it in, or leave the option out.")
    ours = _our_table(document)
    table = document if ours is None else ours
    anchor(table, file.absolute().parent)
    return table


def _our_table(document: dict[str, Any]) -> dict[str, Any] | None:
    match document:
        case {"tool": {"batchgpu": dict() as table}}:
            return table
    return None


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}. Correct it there.") from None


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
