"""How much a vLLM can be asked to score without dying of it."""

import re
from collections.abc import Mapping

from msgspec import structs

from pytest_batchgpu.engines.protocol import SAFE_TO_SCORE, EngineInfo
from pytest_batchgpu.routes.answer import Tokens

_RESERVES_MEMORY_SINCE = (0, 35)
_WITHOUT_THE_RESERVE = ("kv_cache_memory_bytes", "num_gpu_blocks_override")


def scoring_limit(version: str | None, cache: Mapping[str, str]) -> int | None:
    """``cache`` is its cache's configuration as text. None is no limit, and 0 is no scoring."""
    if cache.get("kv_sharing_fast_prefill") == "True":  # Its prompt log probabilities are wrong.
        return 0
    numbers = tuple(map(int, re.findall(r"\d{1,6}", version or "")[:2]))
    has_a_reserve = all(cache.get(name) == "None" for name in _WITHOUT_THE_RESERVE)
    return None if numbers >= _RESERVES_MEMORY_SINCE and has_a_reserve else SAFE_TO_SCORE


def may_score(answer: Tokens, info: EngineInfo) -> bool:
    """Whether its prompt leaves room for a fair part of it, within the engine's limit."""
    limit = info.scoring_limit
    if limit is None:
        return True
    return limit > 0 and len(answer.prompt) + min(len(answer.output), limit // 6) <= limit


def fitted(answer: Tokens, info: EngineInfo) -> Tokens:
    """Cut an answer to what fits the context, and is safe to score."""
    room = min((info.context_limit or 2**62) - 1, info.scoring_limit or 2**62)
    return structs.replace(answer, output=answer.output[: room - len(answer.prompt)])
