"""Checks text against a JSON Schema or a regular expression, as servers understand them."""

import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import msgspec

from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.text import one_line

_MATCH_TIMEOUT_S = 1.0


def json_misfit(text: str, schema: object) -> str | None:
    """Say where a text does not fit. A schema that jsonschema cannot use is not held against it.

    Servers accept such ones: with a type named "dict", or a $ref that leads nowhere.
    """
    try:
        value = decode(text, object)
    except ValueError:
        return "is not valid JSON"
    if not schema:
        return None
    try:
        error = next(validator_for(schema).iter_errors(value), None)
    except Exception:  # What it raises depends on what is wrong.
        return None
    if error is None:
        return None
    return f"does not fit its schema at {one_line(f'{error.json_path}: {error.message}', 160)}"


def matches(pattern: str, text: str, *, whole: bool) -> bool:
    r"""Whether a pattern matches all of a text, or a part. One that is unreadable matches all.

    Servers use automata, on which no pattern is slow. Here, a pattern such as ``(a+)+`` can take
    for ever to reject a text, so running out of time counts as no match. Their dot can match a
    line break, and their ``\W`` any letter outside ASCII.
    """
    import regex  # Unlike re, it has \p{L} and a time limit.

    search = regex.fullmatch if whole else regex.search
    try:
        return any(
            search(pattern, text, regex.DOTALL | alphabet, timeout=_MATCH_TIMEOUT_S)
            for alphabet in (0, regex.ASCII)
        )
    except (regex.error, ValueError):
        return True
    except TimeoutError:
        return False


def validator_for(schema: object) -> Any:
    """Return jsonschema's validator, with decimal ``multipleOf`` and OpenAPI's ``nullable``."""
    return _validator(msgspec.json.encode(schema))


@functools.lru_cache(256)
def _validator(encoded: bytes) -> Any:
    import jsonschema
    import referencing

    schema = msgspec.json.decode(encoded)
    standard = jsonschema.validators.validator_for(schema)

    def multiple_of(validator: Any, step: Any, value: Any, _schema: Any) -> Iterator[Exception]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    def pattern(_validator: Any, wanted: Any, value: Any, _schema: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not matches(wanted, value, whole=False):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    def type_or_null(validator: Any, types: Any, value: Any, own: Any) -> Iterator[Exception]:
        if not (value is None and own.get("nullable")):
            yield from standard.VALIDATORS["type"](validator, types, value, own)

    rules = {"multipleOf": multiple_of, "pattern": pattern, "type": type_or_null}
    kind = jsonschema.validators.extend(standard, rules)  # type: ignore[no-untyped-call]
    return kind(schema, registry=referencing.Registry())  # So that no $ref is ever fetched.
