"""Measures prompts by asking the engine for one token of an answer. We have no tokenizer."""

from dataclasses import dataclass

from pytest_batchgpu.engines.protocol import Completion
from pytest_batchgpu.evidence.prompts import CutPrompt
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.routes.exchange import Body, objects_in
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.routes.shortening import SHORTEST_CUT_TOKENS, allows_shortening
from pytest_batchgpu.workload.filler import filler
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

CAUTIOUS_CHARS_PER_TOKEN = 3.0
_SAMPLE_CHARS = 2000
_ADDED_CHARS = 200


def size_up(engine: EngineHandle, workload: Workload, record: Record, added: int = 0) -> Completion:
    """Send a record with ``added`` characters of filler, for its token count and prefill time."""
    padding = filler(added, seed=f"sizing {added}") if added else ""
    [result] = engine.generate([workload.prompter.body(record, padding)], max_tokens=1)
    return result


def find_a_cut_prompt(engine: EngineHandle, workload: Workload) -> CutPrompt | None:
    """Lengthen the longest prompt a little. If its count of tokens stays, the server cuts it.

    Some servers drop whole earlier messages, so a chat is also lengthened at its first turn.
    """
    real = workload.real_input.longest[:1] if workload.real_input else []
    lengths = ((prompt_length(workload.request(r)), r) for r in (*workload.records, *real))
    chars, longest = max(lengths, key=lambda each: each[0])
    body = workload.request(longest)
    if chars < _SAMPLE_CHARS or allows_shortening(body):
        return None
    more = filler(_ADDED_CHARS, seed="sizing")
    longer = [workload.prompter.body(longest, more), *_with_a_longer_first_turn(body, more)]
    results = engine.generate([body, *longer], batch_size=1, max_tokens=1)
    before, *afters = (result.prompt_tokens for result in results)
    # A tiny count that never changes is a made-up one, unless an earlier turn explains it.
    if before and (before >= SHORTEST_CUT_TOKENS or afters[0] != before):
        for after in filter(None, afters):
            if after <= before + 2:
                return CutPrompt(id=longest.id, chars=chars, tokens=before)
    return None


def _with_a_longer_first_turn(body: Body, more: str) -> list[Body]:
    """Return the chat with more text in its first user message, if that is not also its last."""
    messages = objects_in(body.get("messages"))
    users = [n for n, message in enumerate(messages) if message.get("role") == "user"]
    if len(users) < 2 or not isinstance(text := messages[users[0]].get("content"), str):
        return []
    messages[users[0]] = messages[users[0]] | {"content": f"{more}\n\n{text}"}
    return [body | {"messages": messages}]


@dataclass
class PrefillCost:
    """The time to read a prompt. It grows with the tokens, and for attention with their square."""

    chars_per_token: float | None
    """Of filler. None if the engine's counts did not grow with it."""
    fixed_s: float
    per_token_s: float = 0.0
    per_square_s: float = 0.0

    def seconds(self, tokens: float) -> float:
        return self.fixed_s + self.per_token_s * tokens + self.per_square_s * tokens**2

    def chars(self, tokens: float) -> int:
        return int(tokens * (self.chars_per_token or CAUTIOUS_CHARS_PER_TOKEN))


def measure_prefill(
    engine: EngineHandle, workload: Workload, record: Record, room: int, patience_s: float
) -> PrefillCost:
    """Time ever more filler, up to a third of ``room`` tokens or until it takes ``patience_s``."""
    plain = size_up(engine, workload, record)
    chars = min(_SAMPLE_CHARS, room)
    padded = size_up(engine, workload, record, chars)
    cost = PrefillCost(None, min(plain.latency_s, padded.latency_s))
    if (grew := (padded.prompt_tokens or 0) - (plain.prompt_tokens or 0)) > 0:
        cost.chars_per_token = min(8.0, len(filler(chars, f"sizing {chars}")) / grew)

    tokens = chars / (cost.chars_per_token or CAUTIOUS_CHARS_PER_TOKEN)
    took = padded.latency_s - cost.fixed_s
    cost.per_token_s = took / tokens
    while 2 * tokens < room / 3 and took < patience_s:
        rate = took / tokens
        shorter = tokens
        tokens = min(4 * tokens, room / 3)
        padded = size_up(engine, workload, record, cost.chars(tokens))
        took = max(0.0, padded.latency_s - cost.fixed_s)
        slope = max(0.0, (took / tokens - rate) / (tokens - shorter))
        cost.per_square_s = slope
        cost.per_token_s = max(0.0, took / tokens - slope * tokens)
    return cost
