"""What an engine says of itself and of given tokens, and a result as users see it."""

from typing import Any

from msgspec import Struct, field

from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.routes.answer import Choice, Place, Tokens, text_of
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.reader import read

SAFE_TO_SCORE = 1200
"""Before version 0.35, vLLM holds a whole prompt's logits outside its memory budget."""


class TokenScore(Struct, array_like=True, gc=False):
    word: str
    margin: float
    """How far it trails the likeliest token at its place, in nats."""
    likeliest: str
    place: Place = field(default_factory=lambda: Place(0, {}))
    """Only an answer that has its own log probabilities needs this."""


class Completion(Struct, kw_only=True):
    """One request's result. A failed request has an ``error``, and whatever text had arrived."""

    text: str = ""
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    ttft_s: float | None = None
    latency_s: float = 0.0
    replica: int | None = None
    model: str | None = None
    """The model that the reply names."""
    tokens: Tokens | None = None
    """If the request had ``return_token_ids``."""
    choices: list[Choice] = []
    """Every choice, with its tool calls. An engine that gives only ``text`` may leave it empty."""

    @classmethod
    def of(cls, request: Request, reply: Reply) -> "Completion":
        answer = read(request, reply)
        choices = answer.comparable
        first = choices[0] if choices else Choice()
        if answer.tokens:
            answer.tokens.replica = reply.replica
        return cls(
            text=text_of(first),
            error=answer.fault,
            finish_reason=first.finish_reason,
            prompt_tokens=answer.prompt_tokens,
            output_tokens=answer.output_tokens,
            ttft_s=reply.ttft_s,
            latency_s=reply.latency_s,
            replica=reply.replica,
            model=answer.model,
            tokens=answer.tokens,
            choices=choices,
        )

    @property
    def every_choice(self) -> list[Choice]:
        return self.choices or [Choice(self.text, finish_reason=self.finish_reason)]


class EngineInfo(Struct, kw_only=True):
    """What an engine says of itself once it has started."""

    kind: str = ""
    """Its name in the settings. The rig fills this in."""
    model: str
    models: list[str] = []
    """All that a request may name, if there are any but ``model``."""
    aliases: list[str] = []
    """Other names that it says it has for ``model``."""
    is_a_deployment: bool = False
    """``model`` is a name that the server's owner chose, and its replies give the real one."""
    version: str | None = None
    revision: str | None = None
    context_limit: int | None = None
    cache_tokens: int | None = None
    """How many tokens its KV cache holds."""
    slots: int | None = None
    """The most requests that it runs at once, if it tells."""
    device: str | None = None
    dtype: str | None = None
    defaults: dict[str, Any] | None = None
    """The model's own settings for sampling, which a request can override. None is not known."""
    scoring_limit: int | None = SAFE_TO_SCORE
    """The most tokens that it is known to score at once without running out of memory."""
    replicas: list[Replica] = []
    notes: list[str] = []
    """What the user should be told about its start."""
