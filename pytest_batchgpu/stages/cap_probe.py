"""Finds out whether an engine has a cap on the records that it runs at once.

An engine's figures look the same when it is at a cap as when its prefill budget is full. Tiny
prompts fill neither that budget nor the cache, so an engine that queues them too has a cap.
"""

from collections.abc import Iterator

from pytest_batchgpu.evidence.load import EngineLoad, summarise_load
from pytest_batchgpu.rig.feeder import LoadPattern, Observed
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.routes.exchange import Body

USUAL_TOKENS = 64
"""Long enough for the last request to arrive before the first one ends."""


def tiny_requests(count: int, tokens: int = USUAL_TOKENS, *, like: Body) -> Iterator[Body]:
    """Yield chats, or plain prompts if ``like`` is one."""
    chat = "prompt" not in like
    for number in range(count):
        text = f"Count upwards from {number}."
        prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        yield {**prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def probe_for_a_cap(
    engine: EngineHandle, batch_size: int, tokens: int, *, like: Body
) -> EngineLoad | None:
    """Return the load under one batch of tiny prompts, or None if the engine refused any."""
    observed = Observed()
    bodies = tiny_requests(batch_size, tokens, like=like)
    results = list(engine.stream(bodies, LoadPattern(batch_size), observed))
    if all(result.completion.finish_reason for result in results):
        return summarise_load(observed.readings, batch_size)
    return None
