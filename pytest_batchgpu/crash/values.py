"""The values in a saved row, as text, and whether one is a part of an answer."""

import contextlib
import re
from collections.abc import Iterator

from pytest_batchgpu.files.cells import as_text
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.vectors import trace_of

_WORD = re.compile(r"[^\W_]+")

Values = dict[str, str]
"""By their paths, such as ``result.tags.0``."""


def values_in(row: Row) -> Values:
    return dict(pair for name, value in row.fields.items() for pair in _leaves(name, value))


def plain(text: str) -> str:
    """Return its words in lower case, with a space on either side of each."""
    return " ".join(["", *_WORD.findall(text.casefold()), ""])


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):
            yield from _leaves(path, parse_json(value))
    match value:
        case dict(fields):
            for name, each in fields.items():
                yield from _leaves(f"{path}.{name}", each)
        case [float(), *_] as vector if all(isinstance(x, float | int) for x in vector[:8]):
            yield path, trace_of(vector)
        case list(items):
            for place, each in enumerate(items):
                yield from _leaves(f"{path}.{place}", each)
        case _:
            yield path, "" if value is None else as_text(value)
