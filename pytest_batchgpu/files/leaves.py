"""JSON values in one spelling, so that they can be compared, and their fields by dotted names."""

from collections.abc import Iterator
from decimal import Decimal

import msgspec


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
