"""Reads one HTTP response from a connection. It stamps each read, and parses no body."""

import asyncio
import email.utils
import time
from typing import cast

import httptools

from pytest_batchgpu import units

DONE_EVENTS = (b"[DONE]\n\n", b"[DONE]\r\n\r\n")
_LARGE_BYTES = 2**19


class Response(asyncio.Protocol):
    """The pieces of one response's body, each with the time at which it was read."""

    transport: asyncio.Transport

    def __init__(self, max_bytes: int, *, pauses_when_large: bool) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """By their names in lower case."""
        self.pieces: list[bytes] = []
        self.stamps: list[float] = []
        self.size = 0
        self.failure: str | None = None
        self.ended = 0.0
        self.keeps_alive = False
        """Whether it ended so that its connection can carry another request."""
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._max_bytes = max_bytes
        self._pause_above = _LARGE_BYTES if pauses_when_large else max_bytes

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)

    @property
    def is_finished(self) -> bool:
        return self._parser is None

    @property
    def is_too_large(self) -> bool:
        return self.size > self._max_bytes

    @property
    def retry_after_s(self) -> float | None:
        """The wait that its Retry-After header asks for. That holds a number or a date."""
        if (header := self.headers.get(b"retry-after")) is None:
            return None
        try:
            return max(0.0, float(header))
        except ValueError:
            date = email.utils.parsedate_tz(header.decode("latin-1"))
            return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            self.keeps_alive = False  # These bytes would be taken for the next response.
            return
        self.ended = time.monotonic()
        self.size += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keeps_alive = False
            self.finish("the server's reply is not HTTP")
        if self.size > self._pause_above:
            self._pause_or_give_up()

    def on_message_begin(self) -> None:
        if self._parser is None:
            raise ValueError("a second response")  # This stops the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.stamps.append(self.ended)
        if piece.endswith(DONE_EVENTS):  # Some servers keep the connection open after this.
            self.finish(None)

    def on_message_complete(self) -> None:
        if self._parser and self.status >= 200:
            self.keeps_alive = self._parser.should_keep_alive()
            self.finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        is_whole = self.status and not is_framed and exc is None
        self.finish(None if is_whole else "the connection closed before the response was complete")

    def finish(self, failure: str | None) -> None:
        if self._parser is None:
            return
        self._parser = None  # Break the reference cycle, so that the body is freed promptly.
        self.failure = failure
        if failure:
            self.ended = time.monotonic()
        if not self.done.done():
            self.done.set_result(None)

    def time_out_after(self, seconds: float) -> asyncio.TimerHandle:
        def time_out() -> None:
            self.finish(f"no complete response in {units.duration(seconds)}")

        return self.done.get_loop().call_later(seconds, time_out)

    async def read_on(self) -> None:
        """Read the rest of a large response that has paused."""
        if not self.is_finished:
            self.done = self.done.get_loop().create_future()
            self.transport.resume_reading()
            await self.done

    def _pause_or_give_up(self) -> None:
        if self.is_too_large:
            self.finish(f"the response is over the limit of {units.size(self._max_bytes)}")
        elif not self.done.done():
            self._pause_above = self._max_bytes
            self.transport.pause_reading()
            self.done.set_result(None)
