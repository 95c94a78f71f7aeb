"""Has a server score given tokens, by echoing a prompt with its log probabilities."""

from msgspec import Struct

from pytest_batchgpu.engines.protocol import TokenScore
from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.logprobs import Logprobs, place_of


class _Choice(Struct):
    logprobs: Logprobs


class _Response(Struct):
    choices: tuple[_Choice]


def request(tokens: Tokens) -> Body:
    prompt = [*tokens.prompt, *tokens.output]
    body = {"prompt": prompt, "echo": True, "logprobs": tokens.width, "max_tokens": 1}
    body["temperature"] = 0
    if tokens.drawn:
        body["return_tokens_as_token_ids"] = True
    return body


def scores_in(response: bytes, tokens: Tokens) -> list[TokenScore] | None:
    """Return the scores of ``tokens.output``, or None unless the response has them all.

    The server gives either words or ids, so scores that have a ``place`` lack their words.
    """
    try:
        found = decode(response, type=_Response).choices[0].logprobs
    except ValueError:
        return None
    rows = list(zip(found.tokens, found.rows(), strict=False))
    scores = []
    for word, (own, top) in rows[len(tokens.prompt) :][: len(tokens.output)]:
        if own is None or not top:
            return None
        margin = max(0.0, max(top.values()) - own)
        if tokens.drawn:
            scores.append(TokenScore("", margin, "", place_of(own, top)))
        else:
            scores.append(TokenScore(word, margin, max(top, key=top.__getitem__)))
    return scores if len(scores) == len(tokens.output) else None
