"""A tiny made-up language model behind vLLM's API: it samples, and reports log probabilities."""

import asyncio
import functools
import json
import math
import os
import random
import socket
import sys
import zlib
from dataclasses import dataclass, field

from aiohttp import web

WORDS = [f" {a}{b}{c}" for a in "bdklmnprst" for b in "aeiou" for c in "lmns"]
EVERY_TOKEN = range(len(WORDS))
LENGTH = 24


@dataclass
class Script:
    defaults: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)
    """Settings that it uses whatever was asked."""
    misreads: float = 0.0
    """The share of answers, with over 8 in flight, that are decoded from another prompt."""
    slips: float = 0.0
    """The same, for those that get one wrong token."""
    spikes: float = 0.0
    """The share of answers at any load in which one place's values are far off."""
    blur: float = 0.0
    """Its weights differ by this much from other servers'."""
    version: str = "0.11.0"
    dies_beyond: int = 10**9
    """Tokens in a prompt that it is asked to score."""


@functools.lru_cache(maxsize=2**16)
def logits(topic, place, last):
    chance = random.Random(f"{topic} {place} {last}")
    values = [chance.gauss(0, 1) for _ in WORDS]
    for rank, token in enumerate(chance.sample(range(len(WORDS)), 8)):
        values[token] = 18 - rank * chance.uniform(0.3, 1.2)
    return [value + script.blur * chance.gauss(0, 1) for value in values]


def model(prompt, written, allowed=EVERY_TOKEN, shift=0):
    """Each pass rounds a little differently."""
    values = logits(sum(prompt) + shift, len(written), written[-1] if written else 0)
    return {token: values[token] + rng.uniform(-0.03, 0.03) for token in allowed}


def normalised(values):
    best = max(values.values())
    total = best + math.log(sum(math.exp(value - best) for value in values.values()))
    return {token: value - total for token, value in values.items()}


def likeliest(values, count):
    return sorted(values.items(), key=lambda each: -each[1])[:count]


def draw(values, seen, asked):
    penalty = asked.get("repetition_penalty", 1)
    values = {t: v / penalty if t in seen and v > 0 else v for t, v in values.items()}
    if not (temperature := asked.get("temperature", 1)):
        return max(values, key=values.get)
    kept, mass = {}, 0
    for token, value in likeliest(normalised({t: v / temperature for t, v in values.items()}), 99):
        if mass < asked.get("top_p", 1):
            kept[token], mass = math.exp(value), mass + math.exp(value)
    return rng.choices([*kept], [*kept.values()])[0]


def name(token, body):
    return f"token_id:{token}" if body.get("return_tokens_as_token_ids") else WORDS[token % 200]


async def chat(request):
    body = await request.json()
    stats["in flight"] += 1
    stats["with logprobs"] += bool(body.get("logprobs"))
    is_loaded = stats["in flight"] > 8
    await asyncio.sleep(0.02)
    stats["in flight"] -= 1
    words = body["messages"][-1]["content"].split()
    prompt = [1000 + zlib.crc32(word.encode()) % 9000 for word in words]
    asked = script.defaults | body | script.overrides
    allowed = range(0, len(WORDS), 2) if "structured_outputs" in body else EVERY_TOKEN
    shift = is_loaded and rng.random() < script.misreads
    slip_at = rng.randrange(LENGTH) if is_loaded and rng.random() < script.slips else None
    # Spikes come at an even pace, so that no step has more than its share by luck.
    stats["spikes due"] += script.spikes
    spike_at = rng.randrange(LENGTH) if stats["spikes due"] >= 1 else None
    stats["spikes due"] %= 1
    written, content = [], []
    for place in range(min(LENGTH, body["max_tokens"])):
        values = model(prompt, written, allowed, shift)
        if place == spike_at:
            values[likeliest(values, 2)[1][0]] += rng.uniform(3, 25)
        token = draw(values, written, asked)
        raw = normalised(values)
        top = [{"token": name(t, body), "logprob": v} for t, v in likeliest(raw, 5)]
        content.append({"token": name(token, body), "logprob": raw[token], "top_logprobs": top})
        written.append(min(values, key=values.get) if place == slip_at else token)
    text = "".join(WORDS[token] for token in written)
    choice = {"message": {"content": text}, "finish_reason": "stop", "token_ids": written}
    choice["logprobs"] = {"content": content} if body.get("logprobs") else None
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(written)}
    return web.json_response({"choices": [choice], "prompt_token_ids": prompt, "usage": usage})


async def echo(request):
    body = await request.json()
    if len(body["prompt"]) > script.dies_beyond:
        os._exit(1)
    prompt = [token for token in body["prompt"] if token >= 1000]
    written = body["prompt"][len(prompt) :]
    rows = [("", None, None)] * len(prompt)
    for place, token in enumerate(written):
        raw = normalised(model(prompt, written[:place]))
        listed = [(token, raw[token]), *likeliest(raw, body["logprobs"])]
        rows.append((name(token, body), raw[token], {name(t, body): v for t, v in listed}))
    found = dict(
        zip(["tokens", "token_logprobs", "top_logprobs"], zip(*rows, strict=True), strict=True)
    )
    return web.json_response({"choices": [{"logprobs": found}]})


async def page(request):
    cache = 'vllm:cache_config_info{kv_cache_memory_bytes="None",num_gpu_blocks_override="None"} 1'
    pages = {
        "v1/models": {"data": [{"id": "m"}]},
        "version": {"version": script.version},
        "stats": stats,
    }
    path = request.match_info["path"]
    return web.Response(text=cache) if path == "metrics" else web.json_response(pages[path])


script, rng = Script(**json.loads(sys.argv[1])), random.Random(0)
stats = {"in flight": 0, "with logprobs": 0, "spikes due": 0}
app = web.Application()
app.router.add_post("/v1/chat/completions", chat)
app.router.add_post("/v1/completions", echo)
app.router.add_get("/{path:v1/models|version|metrics|stats}", page)
listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
print(listener.getsockname()[1], flush=True)
web.run_app(app, sock=listener, print=None)
