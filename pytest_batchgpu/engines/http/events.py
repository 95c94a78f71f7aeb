"""Splits a finished stream into its server-sent events, by the HTML standard."""

import codecs
from typing import NamedTuple

_DATA = b"data: "


class ErrorEvent(NamedTuple):
    data: bytes


def messages_in(stream: bytes) -> list[bytes | ErrorEvent]:
    """Return the data of each message and error. An unfinished last event is dropped."""
    text = stream.removeprefix(codecs.BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if text.startswith(_DATA) and text.endswith(b"\n\n"):
        lines = text[len(_DATA) : -2].split(b"\n\n" + _DATA)
        if text.count(b"\n") == 2 * len(lines):  # Each event is one line of data, as is usual.
            return list(filter(None, lines))
    return list(filter(None, map(_read, text.split(b"\n\n")[:-1])))


def end_of(data: bytes, stream: bytes) -> int:
    """Return the offset at which the first message with this data ends."""
    end = 0
    for line in data.split(b"\n"):
        end = stream.index(line, end) + len(line)
    return end


def _read(event: bytes) -> bytes | ErrorEvent | None:
    kind = b""
    lines = []
    for line in event.split(b"\n"):
        name, _, value = line.partition(b":")
        if name == b"data":
            lines.append(value.removeprefix(b" "))
        elif name == b"event":
            kind = value.removeprefix(b" ")
    data = b"\n".join(lines)
    if data and kind == b"error":
        return ErrorEvent(data)
    return data if kind in (b"", b"message") else None
