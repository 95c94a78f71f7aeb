"""Sends a job's requests, and tells a record's failure from the server's.

A failure is the record's only once a *witness* has shown the server to work: a later request of
the same kind, meaning the same route and model, that was answered. If none comes, it probes.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.files.nested import MAX_DEPTH, TooDeep, parse_json
from pytest_batchgpu.night.models import JobModels
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply, Request, error_reply
from pytest_batchgpu.routes.table import route_at
from pytest_batchgpu.settings.secrets import HOW_TO_GIVE_A_KEY, Redactor

RATE_LIMITED = 429
_UNAUTHORIZED = 401
_FORBIDDEN = 403
_TOO_LARGE = 413
_REJECTIONS = {400, _TOO_LARGE, 422}
"""HTTP statuses for a request that the server has read, and finds wrong."""
_BURST = 3
_ALWAYS = 10
"""After so many replies from another model, and none from the job's, waiting is of no use."""
_POLL_S = 0.02
_LONGEST_PAUSE_S = 1.0
_LONGEST_WAIT_S = 5.0


class Call(NamedTuple):
    request: Request
    reply: Reply
    answer: Answer
    ended_at: float
    server: str | None
    """The one that answered, if the job has several."""
    was_rejected: bool = False
    """The server answered, and the answer failed its row's check."""


@dataclass
class _Health:
    in_flight: int = 0
    failures: defaultdict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=100))
    )
    """When the latest ones came, by HTTP status."""
    last_good: Request | None = None
    up_at: float = 0.0
    """When the latest request that succeeded was sent."""
    probed_at: float = 0.0
    """When the latest probe that succeeded was sent."""
    down_at: float = 0.0
    """When a probe last failed."""
    relented_at: float = 0.0
    """When a record that had got a 429 last got past that."""
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Caller:
    """Sends one request at a time for each lane, and keeps what recent replies show of the server.

    For each kind of request it knows when one last succeeded and when a probe last failed. The
    runner asks it whether a failure was the server's, and it waits or probes to find out.
    """

    def __init__(
        self,
        engine: Engine,
        models: JobModels,
        redact: Redactor,
        stopping: asyncio.Event,
        servers: Mapping[int | None, str],
    ) -> None:
        self.engine = engine
        self.models = models
        self.redact = redact
        self.stopping = stopping
        self._servers = servers
        self._health: defaultdict[tuple[str, str], _Health] = defaultdict(_Health)
        self.last_fault = ""
        self.outage: str | None = None
        """The fault of the latest probe, until a request succeeds again."""

    async def send(self, request: Request, *, after_a_429: bool = False) -> Call:
        health = self._health_of(request)
        sent_at = time.monotonic()
        health.in_flight += 1
        try:
            reply = _reject_if_too_deep(await self.engine.send(request))
        finally:
            health.in_flight -= 1
        answer = self.models.read(request, reply)
        call = Call(request, reply, answer, time.monotonic(), self._servers.get(reply.replica))
        if after_a_429 and reply.status != RATE_LIMITED:
            health.relented_at = call.ended_at
        if answer.fault is None:
            health.last_good = request
            health.up_at = max(health.up_at, sent_at)
            self.outage = None
            return call
        health.failures[reply.status].append(call.ended_at)
        self.last_fault = answer.fault = self.redact(answer.fault)
        if reply.status == _UNAUTHORIZED:
            raise EngineError(f"The server refused the key: {answer.fault}.")
        return call

    def was_a_burst(self, failed: Call, own: int) -> bool:
        """Whether other requests lately failed as this did. ``own`` failures were its record's."""
        recent = self._health_of(failed.request).failures[failed.reply.status]
        return sum(at > failed.ended_at - _LONGEST_WAIT_S for at in recent) - own >= _BURST

    async def server_was_down(self, failed: Call) -> bool:
        """Wait for a witness after a failure. Return whether a probe failed before one came."""
        health = self._health_of(failed.request)
        pause_s = _POLL_S
        async with health.probing:
            while health.up_at < failed.ended_at and not self.stopping.is_set():
                if health.in_flight and time.monotonic() - failed.ended_at < _LONGEST_WAIT_S:
                    await asyncio.sleep(_POLL_S)
                elif probe := await self._probe(health, failed):
                    self._stop_unless_retryable(health, probe)
                    self.outage = probe.answer.fault
                    pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)
                    await self.pause(max(pause_s, probe.reply.retry_after_s or 0))
        return health.up_at < failed.ended_at or health.down_at > failed.ended_at

    async def others_were_limited(self, limited: Call, since: float) -> bool:
        """Whether requests that the server can answer have got a 429 too, since that time.

        Other records' answers are no witness here: under a rate limit, some always get through.
        """
        health = self._health_of(limited.request)
        async with health.probing:
            if (
                max(health.relented_at, health.down_at) < since
                and health.probed_at < limited.ended_at
            ):
                await self._probe(health, limited)
        return max(health.relented_at, health.down_at) >= since

    async def pause(self, seconds: float) -> None:
        """Sleep, but no longer than until the job is stopping."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.stopping.wait(), seconds)

    async def _probe(self, health: _Health, failed: Call) -> Call | None:
        """Find out whether the server works. If it does not, return the probe that shows that."""
        sent_at = time.monotonic()
        if probe := await self._failed_probe(health, failed):
            health.down_at = time.monotonic()
        else:
            health.probed_at = sent_at
            health.up_at = max(health.up_at, sent_at)
        return probe

    async def _failed_probe(self, health: _Health, failed: Call) -> Call | None:
        """Repeat a request that once succeeded, or else send the least that a server answers."""
        if health.last_good:
            probe = await self.send(health.last_good)
            # Under sampling, an answer that was once valid need not be so again.
            return None if probe.answer.fault is None or _is_chance(probe.answer) else probe
        path = failed.request.path
        body = failed.request.body
        route = route_at(path)
        model = {"model": body["model"]} if "model" in body else {}
        probe = await self.send(Request(path, route.tiny_request | model if route else body))
        # A tiny request cannot be too large, so this 413 is our own limit on replies.
        is_ours = probe.reply.status == _TOO_LARGE
        tells_them_apart = is_ours or not route or probe.answer.fault != failed.answer.fault
        if probe.answer.model_ran or (probe.reply.status in _REJECTIONS and tells_them_apart):
            return None
        if probe.reply.status == RATE_LIMITED:  # Each model can have a limit of its own.
            return probe
        # A server that has never taken this kind, and takes another, simply lacks this one.
        for other in self._health.values():
            if other.last_good:
                works = (await self.send(other.last_good)).answer.fault is None
                return None if works else probe
        return probe

    def _stop_unless_retryable(self, health: _Health, probe: Call) -> None:
        fault = probe.answer.fault
        if probe.reply.status == _FORBIDDEN:
            raise EngineError(f"The server refused the key ({fault}). {HOW_TO_GIVE_A_KEY}.")
        is_another = probe.answer.model and not self.models.has_answered(probe.request.body)
        if is_another and len(health.failures[200]) >= _ALWAYS:
            raise EngineError(f"No reply is from the job's model: {fault}.")

    def _health_of(self, request: Request) -> _Health:
        return self._health[request.path, str(request.body.get("model"))]


def _is_chance(answer: Answer) -> bool:
    return answer.model_ran and any(choice.text.strip() for choice in answer.choices)


def _reject_if_too_deep(reply: Reply) -> Reply:
    """Turn a reply into an error if its saved row would be too deeply nested for the audit."""
    if reply.body.count(b"{") + reply.body.count(b"[") > MAX_DEPTH - 2:
        try:
            parse_json(f"[[{reply.body.decode(errors='replace')}]]")
        except TooDeep as error:
            return error_reply(_TOO_LARGE, f"the response is {error}")
        except ValueError:
            pass  # The reader reports invalid JSON.
    return reply
