"""The settings that make a job's requests. Saved answers hold only for the recipe that they had."""

import contextlib
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from pytest_batchgpu.routes.requests import LIMIT_FIELDS
from pytest_batchgpu.text import difference, one_line
from pytest_batchgpu.workload.keys import hash_of
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.record import Record

SCHEMA = "scoring.schema"
AS_THEY_ARE = "00000000"
"""The hash for Batch lines that no setting changes."""


class Recipe(Struct, frozen=True, omit_defaults=True):
    """The limit on tokens is no part of it, because raising that keeps the finished answers."""

    parts: dict[str, Any] = {}
    """By the names of the settings."""

    @classmethod
    def of(cls, prompter: Prompter, first: Record | None) -> Self:
        has_columns = first is not None and first.body is None
        is_a_line = first is None or first.roles.is_batch
        defaults = {"temperature": 0} if prompter.fills_in_requests or not is_a_line else {}
        sampling = defaults | dict(prompter.sampling)
        parts = {f"sampling.{name}": v for name, v in sampling.items() if name not in LIMIT_FIELDS}
        parts["requests"] = "built from the settings"
        if prompter.schema is not None:
            parts[SCHEMA] = prompter.schema
        if first and has_columns:
            parts |= {
                "prompt.template": prompter.template.text,
                "prompt.system": prompter.system,
                "prompt.chat": prompter.chat,
                "prompt.examples": [[each.question, each.answer] for each in prompter.examples],
                "the prompt's columns": [name.strip().lower() for name in prompter.columns(first)],
            }
        return cls(parts)

    @property
    def hash(self) -> str:
        return f"{hash_of(self.parts):016x}"[:8] if self.parts else AS_THEY_ARE

    def changes_since(self, old: "Recipe") -> list[str]:
        pairs = {n: (old.parts.get(n), self.parts.get(n)) for n in self.parts | old.parts}
        return [change_in(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]


class Memo(Struct, frozen=True, omit_defaults=True):
    """What a job notes in OUTPUT.recipe for its next start. No saved answer depends on it."""

    recipe: Recipe | None = None
    """Without its secrets. It only words a refusal."""
    id_field: str | None = None
    output_prefix: str = ""
    """These two spare an audit its options."""
    redo: int | None = None
    """A hash of the ``--redo`` that is under way."""
    redo_began: int = 0

    @classmethod
    def read(cls, file: Path) -> Self:
        with contextlib.suppress(OSError, ValueError):
            return msgspec.json.decode(file.read_bytes(), type=cls)
        return cls()


def change_in(name: str, old: object, new: object) -> str:
    was = _shown(old)
    now = _shown(new)
    change = f"{was} -> {now}"
    if " " in was and " " in now:
        change = difference(was, now) or change
    return one_line(f"{name}: {change}", 400)


def _shown(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
