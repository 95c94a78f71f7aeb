"""Values as the text of a table's cells, which a spreadsheet must not run as a formula."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

Fields = dict[str, Any]
Chunks = Callable[[], Iterator[list[Fields]]]
"""Yields all the rows, a few at a time. Finding the columns takes one call, and writing another."""

as_json = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
"""Some spreadsheets also start one at the full-width forms of these signs."""
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?%?")


def as_text(value: object) -> str:
    """Return a text as it is, and anything else as JSON. A date has no quotes."""
    if isinstance(value, str):
        return value
    encoded = as_json(value).decode()
    return msgspec.json.decode(encoded, type=str) if encoded.startswith('"') else encoded


def escaped(text: str) -> str:
    """Put an apostrophe in front of what would be a formula. A signed number stays a number."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip()) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and escaped(text[1:]) == text else text
