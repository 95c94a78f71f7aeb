"""Tells from a reply's count of prompt tokens that the server read only a part of the prompt.

We have no tokenizer, so the count is held against a floor. Tokenizers split text at spaces and
punctuation before they merge it, so each word takes at least one token.
"""

import re

from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import prompt_parts
from pytest_batchgpu.routes.thoughts import visible_part

SHORTEST_CUT_TOKENS = 256
"""No server cuts a prompt that is shorter."""
_USUAL_CHARS_PER_TOKEN = 4
_SLACK = 0.8
"""The share of the floor that has to be counted. A few tokenizers merge common phrases."""
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts without spaces between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese."""
_WORD = re.compile(rf"[{_UNSPACED}]{{1,4}}|[^\W_{_UNSPACED}]{{1,24}}(?:'\w+)?")


def shortening(request: Body, counted: int) -> str | None:
    """Say that the server shortened the prompt, if ``counted`` tokens cannot have held it."""
    parts = prompt_parts(request)
    chars = sum(map(len, parts))
    if _SLACK * chars / _USUAL_CHARS_PER_TOKEN <= max(counted, SHORTEST_CUT_TOKENS):
        return None
    if allows_shortening(request):
        return None
    # Chat templates leave out the thoughts of earlier turns.
    words = sum(_WORD.subn("", visible_part(part))[1] for part in parts)
    if _SLACK * words <= max(counted, SHORTEST_CUT_TOKENS):
        return None
    return (
        f"the server cuts long prompts without saying so: it counted {counted:,} tokens in"
        f" {chars:,} characters. Give it a larger context (Ollama: num_ctx), or shorten the prompt"
    )


def allows_shortening(request: Body) -> bool:
    """Whether the request tells the server to cut a prompt that is too long."""
    return any(
        request.get(name) not in (None, False, "disabled", "NONE")
        for name in ("truncate_prompt_tokens", "truncation", "truncate", "max_tokens_per_doc")
    )
