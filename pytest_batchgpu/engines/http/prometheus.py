"""Reads an engine's load from its Prometheus page."""

import math
import re
from collections.abc import Iterator

from pytest_batchgpu.evidence.samples import Gauges

_RUNNING = (
    b"vllm:num_requests_running",
    b"sglang:num_running_reqs",
    b"llamacpp:requests_processing",
)
_WAITING = (b"vllm:num_requests_waiting", b"sglang:num_queue_reqs", b"llamacpp:requests_deferred")
_KV_CACHE = (b"vllm:kv_cache_usage_perc", b"sglang:token_usage")
_PREEMPTIONS = (b"vllm:num_preemptions_total", b"sglang:num_retracted_requests_total")
_CACHE_CONFIG = b"vllm:cache_config_info"
_SGLANG_CACHE = b"sglang:max_total_num_tokens"
_ONE_PRIORITY = re.compile(rb'[{,]priority="[^"]')
"""SGLang publishes each priority's part of a gauge beside the total, whose label is empty."""
_RANK_IN_AN_ENGINE = re.compile(rb'\b(?:tp|pp|moe_ep)_rank="\d+"')
"""SGLang's processes that share one batch can each publish it."""


def parse_gauges(page: bytes) -> Gauges | None:
    """Return the page's gauges, or None if it has none that we know.

    Counts are summed over the server's engines. The cache figure is the fullest engine's.
    """
    running = _values(page, _RUNNING)
    preemptions = _values(page, _PREEMPTIONS)
    if not running:
        return None
    return Gauges(
        running=round(sum(running)),
        waiting=round(sum(_values(page, _WAITING))),
        kv_cache=max(_values(page, _KV_CACHE), default=None),
        preemptions=round(sum(preemptions)) if preemptions else None,
    )


def parse_cache_config(page: bytes) -> dict[str, str]:
    """Return the configuration of vLLM's cache, as text."""
    labels = next((labels for labels, _ in _series(page, _CACHE_CONFIG)), b"")
    return _named(labels)


def parse_cache_tokens(page: bytes) -> int | None:
    """Return how many tokens the KV caches of all the server's engines hold, if the page says."""
    sizes = {}
    for labels, _ in _series(page, _CACHE_CONFIG):
        config = {n: int(v) for n, v in _named(labels).items() if re.fullmatch(r"[0-9]{1,15}", v)}
        if size := config.get("kv_cache_size_tokens"):
            sizes[config.get("engine")] = size
        else:  # Older versions give each engine the blocks of all.
            return config.get("num_gpu_blocks", 0) * config.get("block_size", 0) or None
    return sum(sizes.values()) or round(sum(_values(page, (_SGLANG_CACHE,)))) or None


def _named(labels: bytes) -> dict[str, str]:
    return dict(re.findall(r'(\w+)="([^"]*)"', labels.decode(errors="replace")))


def _values(page: bytes, names: tuple[bytes, ...]) -> list[float]:
    """Return each engine's value of the first of ``names`` that the page has."""
    for name in names:
        by_engine: dict[bytes, float] = {}
        for labels, value in _series(page, name):
            if not _ONE_PRIORITY.search(labels):
                engine = _RANK_IN_AN_ENGINE.sub(b"", labels)
                by_engine[engine] = max(value, by_engine.get(engine, value))
        if by_engine:
            return list(by_engine.values())
    return []


def _series(page: bytes, name: bytes) -> Iterator[tuple[bytes, float]]:
    """Yield a metric's labels and values. A search costs far less than parsing every histogram."""
    for rest in (b"\n" + page).split(b"\n" + name)[1:]:
        line = rest[: rest.find(b"\n")] if b"\n" in rest else rest
        if line[:1] in (b"{", b" "):
            labels, _, figures = line.rpartition(b"}")
            try:
                value = float(figures.split()[0])
            except (ValueError, IndexError):
                continue
            if math.isfinite(value):
                yield labels, value
