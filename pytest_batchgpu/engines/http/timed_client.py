"""The HTTP client for timed requests: it stamps each read and leaves all parsing for later.

Each request has its own connection. Nothing caps how many are open, and a closed connection is
always that request's failure, never a keep-alive race that a silent retry would have to hide.
"""

import time

from pytest_batchgpu.engines.http.endpoint import Endpoint, why_no_connection
from pytest_batchgpu.engines.http.response import Response
from pytest_batchgpu.engines.http.timed_response import TimedResponse

_HEADERS = b"Connection: close\r\nCache-Control: no-cache, no-store\r\n"
"""The second asks any gateway not to answer from its cache."""


class TimedClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._address: str | None = None
        self._open: set[TimedResponse] = set()
        self.refused = False
        """Whether the latest connection found nothing listening."""

    def got_a_token(self) -> bool:
        """Whether any open response has gained part of an answer since the last call."""
        found = [response.look() for response in self._open]  # A look also reads, so skip none.
        return any(found)

    async def fetch(
        self, path: str, body: bytes | None, *, timeout_s: float, max_bytes: int = 2**24
    ) -> Response:
        """Send a GET, or a POST of ``body``. It never raises: see the response's ``failure``."""
        response = TimedResponse(max_bytes)
        try:
            transport = await self._endpoint.connect(response, timeout_s, self._address)
        except (OSError, UnicodeError) as error:
            self.refused = isinstance(error, ConnectionRefusedError)
            response.finish(None)
            response.failure, response.ended = why_no_connection(error), time.monotonic()
            return response
        self.refused = False
        if self._address is None and (peer := transport.get_extra_info("peername")):
            self._address = peer[0]  # Look the name up once, and not inside every latency.
        timer = response.time_out_after(timeout_s)
        self._open.add(response)
        try:
            if not transport.is_closing():
                transport.write(self._endpoint.request(path, body, _HEADERS))
            await response.done
        finally:
            self._open.remove(response)
            timer.cancel()
            transport.abort()
        return response
