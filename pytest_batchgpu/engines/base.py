"""What the rest of the package may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_batchgpu.engines.protocol import Completion, EngineInfo, TokenScore
from pytest_batchgpu.evidence.samples import Gauges, NodeReading
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply, Request, failure_reply
from pytest_batchgpu.routes.table import request_for
from pytest_batchgpu.settings.schema import Settings


@dataclass(frozen=True)
class EngineSetup:
    """What one replica is built from."""

    settings: Settings
    spawn: SpawnOptions
    """How to start its processes: their log, and an environment that names its GPUs."""
    options: Any = None
    """Its own settings, as the type that its ``EngineKind`` names."""


class Engine(ABC):
    """One way to reach a model. Only ``start`` and ``complete`` have to be written.

    The package itself calls only ``send``, which the built-in engines write in place of
    ``complete``. outside.py turns the one into the other.

    The coroutines all run on one event loop, and must not block it.
    """

    @abstractmethod
    async def start(self) -> EngineInfo:
        """Return once requests can be sent, or raise EngineError with the cause."""

    async def complete(self, body: Body) -> Completion:
        """Answer one request. Only the engine's death raises, as EngineError."""
        request = request_for(body, timed=True)
        return Completion.of(request, await self.send(request))

    async def send(self, request: Request) -> Reply:
        """Answer one request as an OpenAI server would, and raise only as ``complete`` does."""
        return failure_reply(404, f"this engine does not serve {request.path}")

    async def gauges(self) -> Gauges | None:
        """Return the engine's own figures for its load, or None if it has none."""
        return None

    async def render(self, body: Body) -> str | None:
        """Return a chat request's text under the model's chat template, if it can tell."""
        return None

    async def score(self, tokens: Tokens) -> list[TokenScore] | None:
        """Score each token of ``tokens.output`` after those before it. None if it cannot."""
        return None

    async def reset_cache(self) -> bool:
        """Keep later requests from reusing earlier prefixes. Return False if that is impossible."""
        return False

    async def check(self) -> None:
        """Raise EngineError, with the end of the log, if the engine has died."""
        return

    async def stop(self) -> None:
        """End whatever ``start`` began. It may be called at any time, and more than once."""
        return

    def log_tail(self) -> str:
        """Return the end of the engine's log, to follow a message. Empty if there is none."""
        return ""

    @property
    def url(self) -> str | None:
        """The base URL of its own OpenAI-compatible server, if any client could use that."""
        return None

    @property
    def progress(self) -> int:
        """A number that grows whenever the engine produces part of an answer."""
        return 0

    @property
    def process_ids(self) -> list[int]:
        """The roots of the process trees that were started for this engine."""
        return []

    @property
    def remote(self) -> Sequence[NodeReading]:
        """The latest readings from other machines that it runs on."""
        return ()
