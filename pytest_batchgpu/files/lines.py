"""Lines of text from a user's file: UTF-8, or UTF-16 with a byte-order mark, perhaps gzipped."""

import gzip
import io
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import filetype
import webencodings

from pytest_batchgpu.errors import InputError

MAX_LINE = 32 * 2**20
"""Characters in one line: several times a prompt of a million tokens."""
_PEEK_CHARS = 2**20


def read_lines(path: Path, *, damaged_ok: bool = False, split_long: bool = False) -> Generator[str]:
    """Yield lines, each ending in a line feed except perhaps the last.

    Only CR and LF end a line: a Unicode line separator is text. With ``damaged_ok``, bytes that
    do not decode are replaced, and a compressed file that is cut short ends in a broken line.
    With ``split_long``, a line that is too long comes in pieces.
    """
    number = 0
    errors = "replace" if damaged_ok else "surrogateescape"
    try:
        with path.open("rb") as file, _as_text(io.BufferedReader(file), errors) as text:
            while line := text.readline(_PEEK_CHARS if split_long else MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise InputError(
                        f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters."
                        " Save the file with one record on each line."
                    )
                if not line.isascii():
                    line.encode()  # Refuses the bytes that surrogateescape let through.
                yield line if number > 1 else line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{path}, line {number or 1}: not valid UTF-8 or UTF-16. Save the file as UTF-8."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if not damaged_ok:
            raise InputError(
                f"{path}: the gzip data is damaged ({error}). Copy it again."
            ) from None
        yield "\N{REPLACEMENT CHARACTER}"
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None


def read_text(path: Path, limit: int = MAX_LINE) -> str:
    return join_lines(path, read_lines(path), limit)


def join_lines(path: Path, lines: Iterable[str], limit: int) -> str:
    """The whole of a file of at most ``limit`` characters."""
    text = bytearray()  # As UTF-8: the most compact way to hold it while it grows.
    size = 0
    for line in lines:
        size += len(line)
        if size > limit:
            raise InputError(f"{path} is larger than the limit of {limit:,} characters.")
        text += line.encode()
    return text.decode()


def peek(lines: Iterator[str], count: int) -> list[str]:
    """Take up to ``count`` lines, but few if they are huge."""
    head = []
    size = 0
    for line in itertools.islice(lines, count):
        head.append(line)
        size += len(line)
        if size > _PEEK_CHARS and len(head) > 1:
            break
    return head


def _as_text(file: io.BufferedReader, errors: str) -> io.TextIOWrapper:
    is_gzip = filetype.guess_extension(file.peek()) == "gz"
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
    _, encoding = webencodings.decode(stream.peek(2)[:2], fallback_encoding="utf-8")
    return io.TextIOWrapper(stream, encoding.name, errors)
