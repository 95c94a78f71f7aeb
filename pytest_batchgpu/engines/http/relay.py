"""The HTTP client for untimed requests, whose whole response is passed on. It keeps connections."""

import asyncio
import email.utils
import time
from typing import NamedTuple

from pytest_batchgpu.engines.http.endpoint import Endpoint, why_no_connection
from pytest_batchgpu.engines.http.response import Response
from pytest_batchgpu.engines.http.responses import error_reply
from pytest_batchgpu.engines.protocol import Reply

MAX_REPLY_BYTES = 30 * 2**20
"""The largest response. Its saved row has to fit in a line that ``batchgpu audit`` reads."""
_LARGE_BYTES = 2**19
_LARGE_AT_ONCE = 4
"""How many large responses are read at once. The rest wait in their sockets, to bound memory."""
_LONGEST_IDLE_S = 2.0
"""Servers close an idle connection, vLLM after five seconds. A request must not cross with that."""


class _Pausing(Response):
    """Stops reading when it grows large, and wakes its reader to wait for a turn."""

    def data_received(self, data: bytes) -> None:
        before = self.size
        super().data_received(data)
        if before <= _LARGE_BYTES < self.size and not self.done.done():
            self.transport.pause_reading()
            self.done.set_result(None)

    async def read_on(self) -> None:
        if not self.is_finished:
            self.done = self.done.get_loop().create_future()
            self.transport.resume_reading()
            await self.done


class _Idle(NamedTuple):
    transport: asyncio.Transport
    since: float


class _Hangup(asyncio.Protocol):
    """Closes an idle connection that receives anything. That would pass for the next response."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, _data: bytes) -> None:
        self._transport.abort()


class Relay:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._endpoint, self._timeout_s = endpoint, timeout_s
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._idle: list[_Idle] = []

    async def send(self, path: str, data: bytes | None) -> tuple[Reply, bool]:
        """POST ``data``, or else GET. Return the reply, and whether it is events. Never raises."""
        # Let the other callers deal with their replies first. The requests then leave together,
        # which takes far less time than waking the server for each.
        await asyncio.sleep(0)
        response = _Pausing(MAX_REPLY_BYTES)
        try:
            await self._connect(response)
        except (OSError, UnicodeError) as error:
            return error_reply(0, f"no response: {why_no_connection(error)}"), False
        await self._exchange(self._endpoint.request(path, data), response)
        if response.size > MAX_REPLY_BYTES:
            return error_reply(413, response.failure or "the response is too large"), False
        if response.failure:
            return error_reply(0, f"no response: {response.failure}"), False
        reply = Reply(response.status, response.body, _delay(response.headers.get(b"retry-after")))
        kind = response.headers.get(b"content-type", b"")
        return reply, kind.lower().startswith(b"text/event-stream")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    async def _connect(self, response: Response) -> None:
        while self._idle:
            transport, since = self._idle.pop()
            if time.monotonic() - since < _LONGEST_IDLE_S and not transport.is_closing():
                transport.set_protocol(response)
                response.connection_made(transport)
                return
            transport.abort()
        await self._endpoint.connect(response, self._timeout_s)

    async def _exchange(self, request: bytes, response: _Pausing) -> None:
        transport, timer = response.transport, response.time_out_after(self._timeout_s)
        try:
            if not transport.is_closing():
                transport.write(request)
            await response.done
            if not response.is_finished:
                async with self._large:
                    await response.read_on()
        finally:
            timer.cancel()
            response.finish("it was cancelled")
            # A server can refuse a request before it has read all of it.
            if response.keeps_alive and response.status == 200 and not transport.is_closing():
                transport.set_protocol(_Hangup(transport))
                self._idle.append(_Idle(transport, time.monotonic()))
            else:
                transport.abort()


def _delay(retry_after: bytes | None) -> float | None:
    """Return the seconds that a Retry-After header asks for. It holds a number or a date."""
    if retry_after is None:
        return None
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        date = email.utils.parsedate_tz(retry_after.decode("latin-1"))
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
