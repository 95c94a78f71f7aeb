"""Finds out whether an engine has a cap on the records that it runs at once.

An engine's figures look the same when it is at a cap as when its prefill budget is full. Tiny
prompts fill neither that budget nor the cache, so an engine that queues them too has a cap.
"""

from pytest_batchgpu.evidence.load import EngineLoad, summarise_load
from pytest_batchgpu.rig.feeder import LoadPattern, Observed
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.routes.exchange import Body

USUAL_TOKENS = 64
"""Long enough for the last request to arrive before the first one ends."""


def probe_for_a_cap(
    engine: EngineHandle, batch_size: int, tokens: int, *, chat: bool
) -> EngineLoad | None:
    """Return the load under one batch of tiny prompts, or None if the engine refused any."""

    def body(number: int) -> Body:
        text = f"Count upwards from {number}."
        prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        return {**prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}

    observed = Observed()
    results = list(engine.stream(map(body, range(batch_size)), LoadPattern(batch_size), observed))
    if all(result.completion.finish_reason for result in results):
        return summarise_load(observed.readings, batch_size)
    return None
