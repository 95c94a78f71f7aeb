"""Several replicas as one engine. Each request goes to the one with the fewest in flight."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.errors import EngineError, InputError
from pytest_batchgpu.evidence.samples import Gauges, NodeReading, Replica
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.tasks import all_to_end

_REST_S = 2.0
"""How long a failing replica gets no requests. Failing fast would otherwise attract them all."""


@dataclass
class _Member:
    engine: Engine
    replica: Replica
    in_flight: int = 0
    sent: int = 0
    rests_until: float = 0.0
    lost: str | None = None


class Pool(Engine):
    """Spreads requests over its members, and sums their gauges.

    A member that raises EngineError is lost for good. A night then goes on with the others, and a
    stage fails.
    """

    def __init__(self, members: Sequence[tuple[Engine, Replica]]) -> None:
        self._members = [_Member(engine, replica) for engine, replica in members]
        self._serving = self._members
        self.needs_every_member = True
        """If not, one that does not start is lost, and the others go on."""

    @property
    def progress(self) -> int:
        return sum(member.engine.progress for member in self._members)

    @property
    def process_ids(self) -> list[int]:
        return [pid for member in self._members for pid in member.engine.process_ids]

    @property
    def remote(self) -> list[NodeReading]:
        return [reading for member in self._members for reading in member.engine.remote]

    @property
    def losses(self) -> list[str]:
        return [member.lost for member in self._members if member.lost]

    def drop(self, number: int, why: str) -> bool:
        """Send no more requests to a replica. Return False, and keep it, if it is the last."""
        member = self._members[number - 1]
        if all(other.lost for other in self._members if other is not member):
            return False
        member.lost = member.lost or f"Replica {member.replica} was dropped. {why}"
        return True

    @contextlib.contextmanager
    def only_the_first(self) -> Iterator[None]:
        """Send requests to the first replica only, as the control for scaling efficiency."""
        self._serving = self._members[:1]
        try:
            yield
        finally:
            self._serving = self._members

    async def start(self) -> EngineInfo:
        infos: dict[int, EngineInfo] = {}

        async def start(member: _Member) -> None:
            try:
                with self._lost_on_error(member, "did not start"):
                    info = infos[member.replica.number] = await member.engine.start()
            except EngineError:
                if self.needs_every_member or len(self.losses) == len(self._members):
                    raise
                return
            if info.replicas:  # Only it knows where it was placed.
                member.replica = structs.replace(info.replicas[0], number=member.replica.number)

        await all_to_end(map(start, self._members))
        if len(models := {info.model for info in infos.values()}) > 1:
            raise InputError(f"The replicas serve {' and '.join(sorted(models))}. Serve one model.")
        caches = [info.cache_tokens or 0 for info in infos.values()]
        return structs.replace(
            infos[min(infos)],
            cache_tokens=sum(caches) if all(caches) else None,
            context_limit=min(
                filter(None, (info.context_limit for info in infos.values())), default=None
            ),
            scoring_limit=min(
                (info.scoring_limit for info in infos.values() if info.scoring_limit is not None),
                default=None,
            ),
            aliases=[alias for info in infos.values() for alias in info.aliases],
            notes=list(dict.fromkeys(note for info in infos.values() for note in info.notes)),
            replicas=[member.replica for member in self._members],
        )

    async def send(self, request: Request) -> Reply:
        """Send a request to a replica, and to another if that one is lost.

        A timed request has no failover, which would hide a fault.
        """
        if request.timed:
            return await self._send_to(min(self._serving, key=_load), request)
        while alive := [member for member in self._serving if not member.lost]:
            now = time.monotonic()
            member = min(alive, key=lambda each: (each.rests_until > now, _load(each)))
            with contextlib.suppress(EngineError):
                reply = await self._send_to(member, request)
                if reply.status != 200 and reply.retryable:
                    member.rests_until = time.monotonic() + _REST_S
                return reply
        raise EngineError(f"Every replica was lost. {self.losses[-1]}")

    async def gauges(self) -> Gauges | None:
        found = await asyncio.gather(*(member.engine.gauges() for member in self._serving))
        known = [each for each in found if each]
        if len(known) < len(found):
            return None
        preemptions = [each.preemptions for each in known if each.preemptions is not None]
        return Gauges(
            running=sum(each.running for each in known),
            waiting=sum(each.waiting for each in known),
            kv_cache=max(
                (each.kv_cache for each in known if each.kv_cache is not None), default=None
            ),
            preemptions=sum(preemptions) if preemptions else None,
        )

    async def render(self, body: Body) -> str | None:
        return await min(self._members, key=lambda each: bool(each.lost)).engine.render(body)

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        """Score on the replica that wrote the answer. Another's kernels would add their noise."""
        member = self._members[(tokens.replica or 1) - 1]
        if member.lost and not self.needs_every_member:
            return None
        try:
            with self._lost_on_error(member, "was lost"):
                return await member.engine.score(tokens)
        except EngineError:
            if self.needs_every_member:
                raise
            return None

    async def reset_cache(self) -> bool:
        done = []
        for member in self._members:
            with self._lost_on_error(member, "was lost"):
                done.append(await member.engine.reset_cache())
        return all(done)

    async def check(self) -> None:
        if self.losses:  # Even if it has come back: its share went to the others meanwhile.
            raise EngineError(self.losses[0])
        for member in self._members:
            with self._lost_on_error(member, "was lost"):
                await member.engine.check()

    def log_tail(self) -> str:
        return "".join(member.engine.log_tail() for member in self._members)

    async def stop(self) -> None:
        await asyncio.gather(*(member.engine.stop() for member in self._members))

    async def _send_to(self, member: _Member, request: Request) -> Reply:
        member.in_flight += 1
        member.sent += 1
        try:
            with self._lost_on_error(member, "was lost"):
                reply = await member.engine.send(request)
        finally:
            member.in_flight -= 1
        reply.replica = member.replica.number
        return reply

    @contextlib.contextmanager
    def _lost_on_error(self, member: _Member, what: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            member.lost = member.lost or f"Replica {member.replica} {what}. {error}"
            raise EngineError(member.lost) from None


def _load(member: _Member) -> tuple[int, int]:
    return member.in_flight, member.sent
