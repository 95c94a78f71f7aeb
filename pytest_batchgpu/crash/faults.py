"""The ways in which the proxy fails a job's calls, as real engines do."""

import asyncio
import contextlib
import socket
import struct
import time
from collections import Counter

from aiohttp import web

from pytest_batchgpu.crash.schedule import Kind
from pytest_batchgpu.engines.http.frontend import respond
from pytest_batchgpu.routes.exchange import Body, Reply, error_reply

RETRY_AFTER_S = 1
_VICTIMS: dict[Kind, int] = {"429": 3}
"""How many records a fault strikes, if that is more than one."""
_ERRORS = {
    "400": (400, "this request is longer than the model's context"),
    "429": (429, "too many requests"),
    "429-retry-after": (429, "too many requests"),
    "500": (500, "internal error"),
}
_REORDERED_GROUPS = 12
_QUIET_S = 0.02
_GAP_S = 0.003


class Faults:
    """One trial's faults. Each strikes the next calls that are to be answered."""

    def __init__(self, hang_s: float) -> None:
        self.struck: dict[str, Kind] = {}
        """By record."""
        self.refusals: Counter[str] = Counter()
        """How often each record got the 400, which is for good."""
        self.struck_this_start = False
        self._hang_s = hang_s
        self._waiting: list[tuple[Kind, list[str]]] = []
        self._retry_at: dict[str, float] = {}
        self._groups_left = 0
        self._held: list[tuple[int, asyncio.Event]] = []

    def arm(self, kind: Kind, victims: list[str]) -> None:
        """Make a fault strike the next calls, and add their records to ``victims``."""
        if kind in ("reorder", "probe"):
            self._groups_left = _REORDERED_GROUPS
        else:
            self._waiting += [(kind, victims)] * _VICTIMS.get(kind, 1)

    def start_afresh(self) -> None:
        """A job that is started again finds a healthy engine, but for the refused records."""
        if self.struck_this_start:
            self._waiting = [each for each in self._waiting if each[0] not in self.struck.values()]
        self.struck_this_start = False
        self._retry_at = {}

    def due_for(self, record: str) -> Kind | None:
        kind: Kind
        if record in self.refusals:
            kind = "400"
        elif time.monotonic() < self._retry_at.get(record, 0):
            kind = "429-retry-after"
        elif self._waiting and record not in self.struck:
            kind, victims = self._waiting.pop(0)
            victims.append(record)
            if kind == "429-retry-after":
                self._retry_at[record] = time.monotonic() + 0.9 * RETRY_AFTER_S
        else:
            return None
        self.struck[record] = kind
        self.struck_this_start = True
        if kind == "400":
            self.refusals[record] += 1
        return kind

    async def strike(
        self, kind: Kind, request: web.Request, reply: Reply, body: Body
    ) -> web.StreamResponse:
        if kind in _ERRORS:
            refusal = error_reply(*_ERRORS[kind])
            refusal.retry_after_s = RETRY_AFTER_S if kind == "429-retry-after" else None
            return await respond(request, refusal, body)
        response = web.StreamResponse()
        if kind == "hang":
            await asyncio.sleep(self._hang_s)
        elif kind == "cut":
            response = await respond(request, reply, body, share=1 / 2)
            await asyncio.sleep(_QUIET_S)
        if transport := request.transport:
            if kind == "reset":
                with contextlib.suppress(OSError):  # A linger of 0 makes the close send a reset.
                    option = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    transport.get_extra_info("socket").setsockopt(*option)
            transport.abort()
        return response

    async def wait_for_its_turn(self, arrival: int) -> None:
        """While reordering, collect calls until none comes, and let the last go first."""
        if not self._groups_left:
            return
        turn = asyncio.Event()
        held = self._held
        held.append((arrival, turn))
        asyncio.get_running_loop().call_later(_QUIET_S, self._release, held, len(held))
        await turn.wait()

    def _release(self, held: list[tuple[int, asyncio.Event]], size: int) -> None:
        if len(held) == size:
            self._held = []
            self._groups_left = max(0, self._groups_left - 1)
            for place, (_, turn) in enumerate(sorted(held, key=lambda each: -each[0])):
                asyncio.get_running_loop().call_later(place * _GAP_S, turn.set)
