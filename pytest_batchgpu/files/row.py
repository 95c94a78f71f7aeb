"""One row of any file, whatever the letter case of its names."""

import contextlib
import math
from collections.abc import Callable, Iterable
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from msgspec import Struct

from pytest_batchgpu.files.cells import as_text
from pytest_batchgpu.files.nested import parse_json

Broken = Callable[[str, str], None]
"""A callback for a row that cannot be read. It gets the row's place and the reason."""


class Row(Struct, frozen=True, gc=False):
    where: str
    """The file and line, for messages."""
    fields: dict[str, Any]
    delimiter: str | None = None
    """That of its file, if that is a table of text."""

    def name_of(self, candidates: Iterable[str]) -> str | None:
        """The first of ``candidates`` that this row has, whatever its letter case."""
        for wanted in candidates:
            if wanted in self.fields:
                return wanted
            for name in self.fields:
                if name.strip().lower() == wanted.lower():
                    return name
        return None

    def get(self, *candidates: str) -> Any:
        if candidates and candidates[0] in self.fields:
            return self.fields[candidates[0]]
        name = self.name_of(candidates)
        return None if name is None else self.fields[name]

    def nested(self, name: str) -> Any:
        """A field that should hold an object. In a table, that is a cell of JSON."""
        value = self.get(name)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with contextlib.suppress(ValueError):
                return parse_json(value)
        return value


def is_blank(value: object) -> bool:
    """Whether a cell is empty. pandas fills those with NaN."""
    if isinstance(value, str | bytes):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_id(value: object) -> str | None:
    """The same id for 7, 7.0 and "7"; None for what cannot be an id."""
    if isinstance(value, str):
        return value.strip() or None
    if is_blank(value) or isinstance(value, bool):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, Decimal):
        return str(int(value)) if value == int(value) else str(value)
    if isinstance(value, int | float):
        return str(value)
    return as_text(value) if isinstance(value, UUID | date | bytes) else None
