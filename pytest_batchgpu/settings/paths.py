"""The settings that name files. In a settings file they start from that file's folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_batchgpu.files.places import is_url

_PATHS = (
    "baseline", "out", "gate_files", "job.directory", "prompt.examples", "scoring.schema",
    "window.input",
)  # fmt: skip
_NAMES_OR_PATHS = ("dataset", "model", "engine_python")
BUILT_IN_DATASETS = ("gsm8k", "practice")


def anchor(table: dict[str, Any], folder: Path) -> None:
    """Make a file's relative paths mean the same from any working directory."""
    if isinstance(job := table.get("job"), dict) and "command" in job:
        job.setdefault("directory", ".")
    candidates = table.get("candidate")
    for each in [table, *(candidates if isinstance(candidates, list) else ())]:
        if isinstance(each, dict):
            _rewrite(each, folder, str)


def expand_home(table: dict[str, Any]) -> None:
    """Expand ~ in paths. A shell does not do that in --option=~/file."""
    _rewrite(table, Path(), lambda path: str(path) if path.is_absolute() else None)


def make_portable(table: dict[str, Any], folder: Path) -> None:
    """Make the project's paths relative to ``folder``, for a settings file to commit there."""
    folder = folder.absolute()

    def spell(path: Path) -> str:
        ours = path.is_relative_to(folder) or path.is_relative_to(Path.cwd())
        relative = os.path.relpath(path, folder)
        if not ours or (folder / relative).resolve() != path.resolve():  # ".." leaves a symlink.
            return str(path)
        return f"./{relative}" if relative in BUILT_IN_DATASETS else relative

    anchor(table, Path.cwd())
    _rewrite(table, Path.cwd(), spell)
    if table.get("job", {}).get("directory") == ".":
        del table["job"]["directory"]


def _rewrite(table: dict[str, Any], folder: Path, spell: Callable[[Path], str | None]) -> None:
    """Respell each path, taken from ``folder``. A value of the wrong type is refused later."""

    def respelled(key: str, value: object) -> object:
        if isinstance(value, list | tuple) and key == "gate_files":
            return [respelled(key, each) for each in value]
        if not (isinstance(value, str) and value) or is_url(value):
            return value
        path = folder / os.path.expanduser(value)  # noqa: PTH111 Path's raises for "~nobody".
        is_a_name = value in BUILT_IN_DATASETS or (key == "model" and "url" in table)
        is_a_path = key in _PATHS or (os.path.exists(path) and not is_a_name)  # noqa: PTH110
        return (spell(path) or value) if is_a_path else value

    for key in _PATHS + _NAMES_OR_PATHS:
        parent, _, name = key.rpartition(".")
        node = table.get(parent) if parent else table
        if isinstance(node, dict) and name in node:
            node[name] = respelled(key, node[name])
