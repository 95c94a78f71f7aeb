"""How much a vLLM can be asked to score without dying of it."""

import re
from collections.abc import Mapping

from pytest_batchgpu.engines.protocol import SAFE_TO_SCORE

_RESERVES_MEMORY_SINCE = (0, 35)
_WITHOUT_THE_RESERVE = ("kv_cache_memory_bytes", "num_gpu_blocks_override")


def scoring_limit(version: str | None, cache: Mapping[str, str]) -> int | None:
    """``cache`` is its cache's configuration as text. None is no limit, and 0 is no scoring."""
    if cache.get("kv_sharing_fast_prefill") == "True":  # Its prompt log probabilities are wrong.
        return 0
    numbers = tuple(map(int, re.findall(r"\d{1,6}", version or "")[:2]))
    has_a_reserve = all(cache.get(name) == "None" for name in _WITHOUT_THE_RESERVE)
    return None if numbers >= _RESERVES_MEMORY_SINCE and has_a_reserve else SAFE_TO_SCORE
