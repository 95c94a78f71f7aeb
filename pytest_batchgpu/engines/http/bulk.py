"""Reads long streams in bulk, because a read for each token would take most of the client's CPU."""

import asyncio
import os
import re
import select
import socket
import time
from dataclasses import dataclass, field
from functools import cached_property

from pytest_batchgpu.engines.http.response import DONE_EVENTS, Response

_TOKEN = re.compile(rb'(?:content|text|reasoning|arguments)": ?"[^"]')
"""Part of an answer. Comments, pings and empty deltas can come from a stalled server."""
_LONG_S = 0.5
"""A shorter stream is read as it comes, because a few milliseconds would be much of its latency."""
_PEEK_EVERY_S = 0.01
_BUFFER_BYTES = 2**15
_ENDINGS = (b"0\r\n\r\n", *DONE_EVENTS, *(event + b"\r\n" for event in DONE_EVENTS))
"""HTTP's last chunk, and the last event, alone or in a chunk."""


@dataclass
class _Stream:
    response: Response
    long_at: float = field(default_factory=lambda: time.monotonic() + _LONG_S)
    pieces_seen: int = 0
    has_a_token: bool = False
    descriptor: int | None = None
    """That of its socket, once it is read in bulk."""


class BulkReader:
    """Follows the timed responses that are open.

    Only a stream's first token and its end are timed. In between, the kernel collects its bytes,
    and ``got_a_token`` reads them. The end still has to be seen promptly:

    - If the server will close the connection, SO_RCVLOWAT silences the socket until that close.
    - Otherwise we peek at new bytes for an ending. A peek is far cheaper than a read, because it
      sends no acknowledgement. The event loop gets the socket back to read the ending.

    A stream under TLS is always read as it comes.
    """

    def __init__(self) -> None:
        self._streams: dict[Response, _Stream] = {}
        self._peeked: dict[int, tuple[socket.socket, Response]] = {}
        self._buffer = bytearray(_BUFFER_BYTES)
        self._next_peek: asyncio.TimerHandle | None = None

    def add(self, response: Response) -> None:
        self._streams[response] = _Stream(response)

    def discard(self, response: Response) -> None:
        """Call this before its connection is closed."""
        stream = self._streams.pop(response, None)
        if stream and stream.descriptor is not None:
            self._stop_peeking(stream.descriptor, response)

    def got_a_token(self) -> bool:
        """Read what has been collected. Return whether a token came since the last call."""
        found = False
        now = time.monotonic()
        for response, stream in self._streams.items():
            if response.transport.is_closing():  # Its descriptor may be another's by now.
                continue
            if stream.descriptor is not None:
                _read(stream.descriptor, response)
            if not (found and stream.has_a_token):
                is_new = any(map(_TOKEN.search, response.pieces[stream.pieces_seen :]))
                stream.has_a_token |= is_new
                found |= is_new
            stream.pieces_seen = len(response.pieces)
            if stream.descriptor is None and stream.has_a_token and now >= stream.long_at:
                self._collect(stream)
        return found

    @cached_property
    def _arrivals(self) -> select.epoll:
        return select.epoll()

    def _collect(self, stream: _Stream) -> None:
        response = stream.response
        if response.transport.get_extra_info("sslcontext"):
            return
        connection = response.transport.get_extra_info("socket")
        stream.descriptor = descriptor = connection.fileno()
        if response.headers.get(b"connection", b"").lower() == b"close":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BUFFER_BYTES)
            return
        response.transport.pause_reading()
        self._peeked[descriptor] = socket.socket(fileno=descriptor), response
        self._arrivals.register(descriptor, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        if self._next_peek is None:
            self._peek()

    def _peek(self) -> None:
        for descriptor, events in self._arrivals.poll(0, max(1, len(self._peeked))):
            connection, response = self._peeked[descriptor]
            if events != select.EPOLLIN or self._may_have_ended(connection):
                self._stop_peeking(descriptor, response)
                response.transport.resume_reading()
        self._next_peek = None
        if self._peeked:
            self._next_peek = asyncio.get_running_loop().call_later(_PEEK_EVERY_S, self._peek)

    def _may_have_ended(self, connection: socket.socket) -> bool:
        try:
            size = connection.recv_into(self._buffer, 0, socket.MSG_PEEK)
        except OSError:  # The event loop reports it.
            return True
        return size == _BUFFER_BYTES or self._buffer.endswith(_ENDINGS, 0, size)

    def _stop_peeking(self, descriptor: int, response: Response) -> None:
        connection, owner = self._peeked.get(descriptor, (None, None))
        if connection and owner is response:
            del self._peeked[descriptor]
            connection.detach()  # The descriptor is the transport's to close.
            if not response.transport.is_closing():
                self._arrivals.unregister(descriptor)


def _read(descriptor: int, response: Response) -> None:
    try:
        data = os.read(descriptor, _BUFFER_BYTES)
    except OSError:  # Nothing came, or the event loop reports it next.
        return
    response.data_received(data)
