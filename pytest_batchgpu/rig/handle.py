"""A started engine, as tests see it."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.devices import Devices
from pytest_batchgpu.engines.protocol import Completion, EngineInfo, TokenScore
from pytest_batchgpu.engines.scoring_limit import fitted, may_score
from pytest_batchgpu.engines.timeouts import reset_in_time, score_in_time, start_in_time
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.samples import Gauges, NodeReading
from pytest_batchgpu.machine.own_process import allow_connections
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.rig.feeder import Feeder, LoadPattern, Observed, Sent
from pytest_batchgpu.rig.loop import HEARTBEAT_S, Loop
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body, Reply
from pytest_batchgpu.routes.table import CHAT, route_of
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.prompts import Prompter, with_fields
from pytest_batchgpu.workload.record import Record

if TYPE_CHECKING:
    from pytest_batchgpu.engines.http.frontend import Frontend

DEFAULT_BATCH_SIZE = 256
Prompt = str | list[dict[str, Any]] | Mapping[str, Any]


class TimedReply(NamedTuple):
    position: int
    started: float
    completion: Completion
    reply: Reply


class EngineHandle:
    """A started engine. docs/api.md lists its public part."""

    info: EngineInfo
    start_s: float
    """Seconds from the start of its process until it could take requests."""
    devices: Devices
    """The GPUs of this machine that it uses."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        loop: Loop,
        sampler: Sampler,
        on_stop: Callable[["EngineHandle"], None],
    ) -> None:
        self.settings = settings
        self.engine = engine
        self._loop = loop
        self._sampler = sampler
        self._on_stop = on_stop
        self._observing: Observed | None = None
        self._frontend: Frontend | None = None
        self._stopped = self._abandoned = False

    def __repr__(self) -> str:
        return f"<EngineHandle {self.settings.engine} {self.settings.model or ''}>"

    @property
    def url(self) -> str:
        """A base URL, ending in ``/v1``, for any OpenAI client. The model is ``info.model``.

        An engine that is not one plain server gets a front end on loopback, until it stops.
        """
        self._refuse_if_stopped()
        if self.engine.url:
            return self.engine.url
        if self._frontend is None:
            from pytest_batchgpu.engines.http.frontend import Frontend  # aiohttp is slow to import.

            self._frontend = Frontend(self.engine, [self.info.model, *self.info.models])
            self._loop.call(self._frontend.start())
        return self._frontend.url

    @property
    def process_ids(self) -> list[int]:
        """The roots of its process trees. Empty for a server that was already running."""
        return self.engine.process_ids

    @property
    def remote(self) -> Sequence[NodeReading]:
        return self.engine.remote

    @property
    def gauges(self) -> Gauges | None:
        """The engine's latest figures, while requests are running."""
        observed = self._observing
        return observed.readings[-1].gauges if observed and observed.readings else None

    @property
    def alive(self) -> bool:
        """Whether it can be used. After an interrupted call it cannot: requests may linger."""
        if self._stopped or self._abandoned:
            return False
        try:
            self.check()
        except EngineError:
            return False
        return True

    def check(self) -> None:
        """Raise EngineError if it has died, as opposed to having been stopped."""
        if not self._stopped:
            self._loop.call(self.engine.check())

    def generate(
        self, prompts: Iterable[Prompt], *, batch_size: int = DEFAULT_BATCH_SIZE, **sampling: Any
    ) -> list[Completion]:
        """Answer each prompt: a string, a list of messages, or a whole request.

        Results are in the prompts' order. A failed request has its own ``error``.
        """
        if isinstance(prompts, str | Mapping) or batch_size < 1:
            raise ValueError("generate takes a list of prompts, and a batch_size of 1 or more")
        bodies = [with_fields(self._body(prompt), sampling) for prompt in prompts]
        pattern = LoadPattern(max(1, min(batch_size, len(bodies))), self.settings.feed)
        results = sorted(self.stream(bodies, pattern, Observed()), key=lambda each: each.position)
        return [result.completion for result in results]

    def reset_cache(self) -> bool:
        """Forget cached prefixes. False if this engine cannot be made to."""
        return self._loop.call(reset_in_time(self.engine, self.settings))

    def render(self, body: Body) -> str | None:
        return self._loop.call(self.engine.render(body)) if route_of(body) is CHAT else None

    def score(self, answers: Sequence[Tokens]) -> list[list[TokenScore] | None]:
        """Score answers together, as far as they fit the context and what is safe to score."""
        parts = [fitted(each, self.info) for each in filter(self.may_score, answers)]
        found = iter(self._loop.call(score_in_time(self.engine, self.settings, parts)))
        return [next(found) if self.may_score(each) else None for each in answers]

    def may_score(self, answer: Tokens) -> bool:
        return may_score(answer, self.info)

    def stop(self) -> None:
        if not self._stopped:
            if self._frontend:
                self._loop.submit(self._frontend.stop()).result()
            self._loop.submit(self.engine.stop()).result()
            self._stopped = True
            self._on_stop(self)

    def start(self) -> None:
        began = time.monotonic()
        info = self._loop.call(start_in_time(self.engine, self.settings))
        self.info = structs.replace(info, kind=str(self.settings.engine))
        self.start_s = time.monotonic() - began

    def stream(
        self, bodies: Iterable[Body], pattern: LoadPattern, observed: Observed
    ) -> Iterator[TimedReply]:
        """Yield results as they come. ``bodies`` is read on the loop's thread, as room is made."""
        self._refuse_if_stopped()
        allow_connections(pattern.batch_size)
        results: queue.SimpleQueue[Sent | None] = queue.SimpleQueue()
        feeder = Feeder(self.engine, pattern, results.put, observed)
        with self._sampler.phase("computing"):
            self._observing = observed
            feeding = self._loop.submit(
                feeder.run(bodies, self.settings.stall_timeout, self.settings.sample_interval)
            )
            feeding.add_done_callback(lambda _: results.put(None))
            try:
                while True:
                    self._loop.heartbeat()
                    try:
                        sent = results.get(timeout=HEARTBEAT_S)
                    except queue.Empty:
                        continue
                    if sent is None:
                        break
                    completion = Completion.of(sent.request, sent.reply)
                    yield TimedReply(sent.position, sent.started, completion, sent.reply)
                feeding.result()
            except BaseException:
                self._abandoned = True
                raise
            finally:
                feeding.cancel()
                self._observing = None

    def _refuse_if_stopped(self) -> None:
        if self._stopped:
            raise EngineError(
                "This engine was stopped. Ask for its fixture in the test that uses it."
            )

    def _body(self, prompt: Prompt) -> Body:
        settings = self.settings
        prompter = Prompter(max_tokens=settings.max_tokens, sampling=settings.sampling)
        if not isinstance(prompt, str):
            body = {"messages": prompt} if isinstance(prompt, list) else dict(prompt)
            return with_fields(prompter.body(Record("", "", None, body=body)), body)
        plain = {"prompt": prompt} if not settings.prompt.chat else None
        return prompter.body(Record("", prompt, None, body=plain))
