"""An OpenAI-compatible server that we start and stop, on loopback."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from pytest_batchgpu.engines.base import EngineSetup
from pytest_batchgpu.engines.http.endpoint import Endpoint
from pytest_batchgpu.engines.openai import OpenAIEngine
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.machine.child import GRACE_S, Child, fill_command
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.settings.secrets import api_key


def attach_or_launch(setup: EngineSetup) -> OpenAIEngine:
    """Build the ``openai`` engine: attach to ``url``, or else launch ``engine_command``."""
    settings = setup.settings
    if settings.urls:
        url = settings.urls[0]
        return OpenAIEngine(settings, Endpoint(url, api_key(settings, url)))

    def command(port: int) -> list[str]:
        values = {"port": port, "model": settings.model or "{model}"}
        return fill_command(settings.engine_command or "", values)

    return ServerEngine(setup, command)


class ServerEngine(OpenAIEngine):
    def __init__(
        self, setup: EngineSetup, command: Callable[[int], Sequence[str]], *, key: str | None = None
    ) -> None:
        """``command(port)`` gives the words that start the server on that port of 127.0.0.1.

        Requests carry ``key``, or else the API key from the environment.
        """
        port = _free_port()
        endpoint = Endpoint(f"http://127.0.0.1:{port}", key or api_key(setup.settings))
        super().__init__(setup.settings, endpoint)
        self._command = command(port)
        self._spawn = setup.spawn
        self._child: Child | None = None

    @property
    def process_ids(self) -> list[int]:
        return [self._child.pid] if self._child else []

    async def start(self) -> EngineInfo:
        self._child = child = Child(self._command, self._spawn)
        while (await self.get("/v1/models")).status in (0, 502, 503):
            if child.status is not None:
                raise EngineError(
                    f"The engine did not start: it {child.how_it_ended()}.{child.log_tail()}"
                )
            await asyncio.sleep(0.1)
        return await super().start()

    async def send(self, request: Request) -> Reply:
        reply = await super().send(request)
        # A check can take seconds, which a timed request spends only if the port is closed.
        if reply.status == 0 and (self._client.refused or not request.timed):
            await self.check()
        return reply

    async def check(self) -> None:
        child = self._child
        if child is None:
            return
        if child.status is None and (await self.get("/v1/models")).status == 0:
            # It stops answering first, and the rest of its tree can take a moment to end.
            await child.wait(GRACE_S + 1)
        if child.status is not None:
            raise EngineError(f"The engine died: it {child.how_it_ended()}.{child.log_tail()}")

    def log_tail(self) -> str:
        return self._child.log_tail() if self._child else ""

    async def stop(self) -> None:
        await super().stop()
        if self._child:
            await self._child.stop()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
