"""JSON: parsed within a limit on its depth, and spelled in one way so that it can be compared."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeVar

import jiter
import msgspec

T = TypeVar("T")
MAX_DEPTH = 100
"""Levels of nesting in one record."""
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class TooDeep(ValueError):
    pass


def parse_json(text: str) -> Any:
    """Parse JSON, with the NaN that Python writes too. Raises ValueError."""
    try:
        value = jiter.from_json(text.encode(), cache_mode="keys")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise TooDeep(TOO_DEEP) from None
        raise
    may_be_deep = len(text) > 2 * MAX_DEPTH and text.count("{") + text.count("[") > MAX_DEPTH
    if may_be_deep and is_too_deep(value):
        raise TooDeep(TOO_DEEP)
    return value


def decode(data: bytes | str, type: type[T]) -> T:
    """Parse strict JSON as ``type``. Raises only ValueError, however deep it is."""
    try:
        return msgspec.json.decode(data, type=type)
    except RecursionError:
        raise TooDeep(TOO_DEEP) from None


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True


def canonical(value: object) -> str:
    """Return a value as JSON with sorted keys, and with 200 for 200.0."""
    return msgspec.json.encode(_with_whole_numbers(value), order="sorted").decode()


def leaves(document: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each field that is not an object with fields of its own, and its value as JSON."""
    for name, value in document.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, canonical(value)


def _with_whole_numbers(value: object) -> object:
    match value:
        case dict(fields):
            return {name: _with_whole_numbers(each) for name, each in fields.items()}
        case list(items):
            return list(map(_with_whole_numbers, items))
        case float(number) if number.is_integer():
            return int(Decimal(repr(number)))  # int(1e23) would not be 10**23.
    return value
