"""Has a server score given tokens, by echoing a prompt with its log probabilities."""

from msgspec import Struct

from pytest_batchgpu.engines.protocol import TokenScore
from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body


class _Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class _Choice(Struct):
    logprobs: _Logprobs


class _Response(Struct):
    choices: tuple[_Choice]


def request(tokens: Tokens) -> Body:
    prompt = [*tokens.prompt, *tokens.output]
    return {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


def scores_in(response: bytes, tokens: Tokens) -> list[TokenScore] | None:
    """Return the scores of ``tokens.output``, or None unless the response has them all."""
    try:
        found = decode(response, type=_Response).choices[0].logprobs
    except ValueError:
        return None
    rows = list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=False))
    scores = [
        TokenScore(word, max(0.0, max(top.values()) - own), max(top, key=top.__getitem__))
        for word, own, top in rows[len(tokens.prompt) :][: len(tokens.output)]
        if top and own is not None
    ]
    return scores if len(scores) == len(tokens.output) else None
