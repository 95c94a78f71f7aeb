"""Spells settings in TOML one line at a time, so that each line can carry a comment."""

import json
from collections.abc import Mapping
from typing import Any


def toml_lines(table: Mapping[str, Any]) -> list[str]:
    return [toml_line(key, value) for key, value in table.items()]


def toml_line(key: str, value: Any) -> str:
    return f"{key if key.isascii() and key.isidentifier() else _spell(key)} = {_spell(value)}"


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(toml_lines(value)) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    if value is None:  # What a saved run makes of it.
        return "nan"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
