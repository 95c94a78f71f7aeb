"""The HTTP client. It stamps each read, never retries, and leaves all parsing for later."""

import asyncio
import time
from typing import NamedTuple

from pytest_batchgpu.engines.http.bulk import BulkReader
from pytest_batchgpu.engines.http.endpoint import Endpoint, why_no_connection
from pytest_batchgpu.engines.http.response import Response

_OWN_CONNECTION = b"Connection: close\r\nCache-Control: no-cache, no-store\r\n"
"""The second header asks any gateway not to answer from its cache."""
_LARGE_AT_ONCE = 4
"""How many large responses are read at once. The rest wait in their sockets, to bound memory."""
_LONGEST_IDLE_S = 2.0
"""Servers close an idle connection, vLLM after five seconds. A request must not cross with that."""


class _Idle(NamedTuple):
    transport: asyncio.Transport
    since: float


class _Hangup(asyncio.Protocol):
    """Closes an idle connection that receives anything. That would pass for the next response."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, _data: bytes) -> None:
        self._transport.abort()


class Client:
    """Sends requests to one server, with no cap on how many are open.

    With ``keep_alive``, a request shares connections with others, and a large response waits its
    turn. Without it, a request has a connection to itself and is never held up, so it can be timed.
    A closed connection is then always that request's failure, and never a keep-alive race that a
    silent retry would have to hide.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._address: str | None = None
        self._idle: list[_Idle] = []
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self.streams = BulkReader()
        self.refused = False
        """Whether the latest connection found nothing listening."""

    async def fetch(
        self, path: str, body: bytes | None, *, keep_alive: bool, timeout_s: float, max_bytes: int
    ) -> Response:
        """Send a GET, or a POST of ``body``. It never raises: see the response's ``failure``."""
        response = Response(max_bytes, pauses_when_large=keep_alive)
        try:
            if not (keep_alive and self._reuse_a_connection(response)):
                await self._connect(response, timeout_s, timed=not keep_alive)
        except (OSError, UnicodeError) as error:
            self.refused = isinstance(error, ConnectionRefusedError)
            response.finish(why_no_connection(error))
            return response
        self.refused = False
        transport = response.transport
        timer = response.time_out_after(timeout_s)
        try:
            if not transport.is_closing():
                headers = b"" if keep_alive else _OWN_CONNECTION
                transport.write(self._endpoint.request(path, body, headers))
            del body  # Hundreds of long prompts can be waiting here.
            if not keep_alive:
                self.streams.add(response)
            await response.done
            if not response.is_finished:
                async with self._large:
                    await response.read_on()
        finally:
            timer.cancel()
            self.streams.discard(response)
            response.finish("it was cancelled")
            # A server can refuse a request before it has read all of it.
            if keep_alive and response.keeps_alive and response.status == 200:
                transport.set_protocol(_Hangup(transport))
                self._idle.append(_Idle(transport, time.monotonic()))
            else:
                transport.abort()
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _reuse_a_connection(self, response: Response) -> bool:
        while self._idle:
            transport, since = self._idle.pop()
            if time.monotonic() - since < _LONGEST_IDLE_S and not transport.is_closing():
                transport.set_protocol(response)
                response.connection_made(transport)
                return True
            transport.abort()
        return False

    async def _connect(self, response: Response, timeout_s: float, *, timed: bool) -> None:
        """Timed requests look the name up once, and not inside every latency.

        The others look each time, because a server can move during a night.
        """
        address = self._address if timed else None
        transport = await self._endpoint.connect(response, timeout_s, address)
        if self._address is None and (peer := transport.get_extra_info("peername")):
            self._address = peer[0]
