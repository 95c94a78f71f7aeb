"""An OpenAI-compatible server with a known pace and scripted faults. Run it by path.

It solves the practice problems, or replays saved outputs for GSM8K.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from scheduler import Scheduler


@dataclass
class Script:
    models: list = field(default_factory=lambda: ["fake-model"])
    like_vllm: bool = True
    """It has /metrics, and takes cache_salt."""
    like_sglang: bool = False
    """Its figures have SGLang's names, and its token ids the form of SGLang 1.0.1."""
    base: str = "/v1"
    key_header: str = "Authorization"
    refuses: list = field(default_factory=list)
    """Fields that a request may not have."""
    context: int | None = 2048
    key: str | None = None
    replay: list | None = None
    """The files of questions and of outputs."""
    or_replay: str | None = None
    """Another file of outputs. Each request gets either."""
    seed: int = 0
    answer: str | None = None
    """One text for every request."""
    classifies: bool = False
    """It gives each numbered ticket one of three labels, unless it is asked for a summary."""
    delay: float = 0.05
    delay_above: list | None = None
    """With over the first in flight, the second is the delay."""
    per_char: float = 0.0
    """Seconds for each character of the question."""
    slots: int = 100_000
    """Requests above this many wait in a queue."""
    cache_tokens: int | None = None
    prefill_per_s: float | None = None
    replays_by: list | None = None
    """A gateway's cache: it looks a request up by these fields."""
    junk_above: int | None = None
    junk_beyond_chars: int | None = None
    junk_containing: str | None = None
    empty_share: float = 0.0
    renamed_after: int | None = None
    reads_tokens: int | None = None
    """It cuts longer prompts to this, and says nothing."""
    reads_turns: int = 0
    """It drops all but so many of a chat's last messages, and says nothing."""
    thinks: str | None = None
    """What opens its thought. One that has under 200 tokens is cut off, after the right number."""
    scores: bool = False
    """It returns token ids, one for each character, and scores them."""
    scoring_delay: float = 0.0
    slips: list | None = None
    """With over the first in flight, the second's share of answers has one wrong letter."""
    doubts: str = ""
    """When it scores these characters, they trail the likeliest by 0.2 nats."""
    template: str = ""
    wrong_share: float = 0.0
    wrong_above: list | None = None
    """With over the first in flight, the second's share of questions is answered wrongly."""
    relabels_above: int | None = None
    """With more than this in flight, two tickets in five get the wrong label."""
    loops_above: int | None = None
    mix_above: int | None = None
    """With more than this in flight, a request gets the answer to the one before."""
    faults: list = field(default_factory=list)
    """Each is a kind, a share, and the first and last request that it can hit. A last of None
    means for ever, and a negative one that the share grows from nothing until that request."""
    swaps_only_text: bool = False
    """Those faults leave the token ids as they were."""
    rewords: float = 0.0
    """The share of answers that come in other words."""
    outage: list | None = None
    """From this request on, for so many seconds, all get this status or finish reason."""
    cut_above: int | None = None
    cut_share: float = 1.0
    terse_above: int | None = None
    wrong_in_step: list | None = None
    """A run.json and a step's name. Answers are wrong in that step, after the first stage."""
    wrong_beyond_chars: int | None = None
    and_above: int = 0
    """Long prompts go wrong only with more than this in flight."""
    refuse_beyond_chars: int | None = None
    slow_every: int | None = None
    fail_every: int | None = None
    fail_status: int = 500
    fail_containing: str | None = None
    fail_first: int = 0
    retry_after: str | None = None
    endless_containing: str | None = None
    """The response to such a question never ends."""
    pings: bool = False
    """Every response is an endless stream of keep-alive events, with no token."""
    nesting: int = 0
    """Levels in a field of each unstreamed response."""
    stall_after: int | None = None
    die_after: int | None = None
    slowdown: float = 0.0
    """Seconds added to every delay for each request so far."""
    start_delay: float = 0.0
    stubborn: bool = False
    """It ignores SIGTERM, and so does a child of it that leaves the process group."""
    pid_file: str | None = None
    temp_bytes: int = 0
    leak_bytes: int = 0
    """RAM kept for each request."""
    gpu_script: str | None = None
    """The NVML stand-in's script: a line is added to it for each of ``gpu_lines``."""
    gpu_lines: dict = field(default_factory=dict)


class Server:
    def __init__(self, script):
        self.script = script
        self.count = self.in_flight = self.peak = 0
        self.scheduler = Scheduler(script.slots, script.cache_tokens, script.prefill_per_s)
        self.answered = set()
        self.chance = random.Random(script.seed)
        self.previous = "#### -1"
        self.outage_ends = None
        self.leaked = []
        self.seen = collections.Counter()
        self.requests = collections.deque(maxlen=5000)
        self.replies = collections.defaultdict(list)
        if script.replay:
            questions, *outputs = (
                [json.loads(line) for line in Path(name).read_bytes().splitlines()]
                for name in filter(None, [*script.replay, script.or_replay])
            )
            for row in itertools.chain(*outputs):
                self.replies[questions[row["index"]]["question"]].append(row["output"])

    def solve(self, question, crowd):
        script = self.script
        if script.answer is not None:
            return script.answer
        if script.classifies and (ticket := re.search(r"Ticket (\d+)", question)):
            number = int(ticket[1])
            number += crowd > (script.relabels_above or crowd) and number % 5 < 2
            label = ["billing", "shipping", "other"][number % 3]
            return "Someone wrote in." if "Summarise" in question else f"Category: {label}"
        for part in question.split("\n\n") if self.replies else ():
            if part in self.replies:
                return self.chance.choice(self.replies[part])
        found = re.search(r"(\w+) has (\d+) (\w+) and (\w+) (\d+)", question)
        if not found:
            return f"I heard {question[-200:]}"
        a, b = int(found[2]), int(found[5])
        result = a + b if found[4] in ("buys", "finds") else a - b
        unlucky = zlib.crc32(found[0].encode()) % 1000 < script.wrong_share * 1000
        if script.wrong_above and crowd > script.wrong_above[0]:
            unlucky = zlib.crc32(found[0].encode()) % 1000 < script.wrong_above[1] * 1000
        lost = script.wrong_beyond_chars and len(question) > script.wrong_beyond_chars
        lost = lost and crowd > script.and_above
        result += 100 * bool(unlucky or lost or self.is_in_the_bad_step())
        return f"{found[0]}, so there are {result}.\n#### {result}"

    def with_a_fault(self, text, number):
        if not self.script.faults:
            return text
        other, self.previous = self.previous, text
        for kind, share, first, last in self.script.faults:
            grown = min(1, number / -last) if last and last < 0 else 1
            is_on = first <= number and (grown < 1 or not last or last < 0 or number <= last)
            if is_on and self.chance.random() < share * grown:
                return {
                    "swapped": other,
                    "looping": f"{text}{' and so on' * 40}",
                    "refused": "I'm sorry, but I cannot help with that request.",
                    "wrong": re.sub(r"\d+$", "987654", text),
                    "slipped": text.replace(" ", "~", 1),
                    "empty": "",
                }[kind]
        return text

    def is_in_the_bad_step(self):
        if not self.script.wrong_in_step:
            return False
        file, name = self.script.wrong_in_step
        stages = json.loads(Path(file).read_bytes())["stages"]
        steps = [step for stage in stages[1:] for step in stage["steps"]]
        return any(step["name"] == name and not step["finished"] for step in steps)

    def has_the_key(self, request):
        script = self.script
        wanted = f"Bearer {script.key}" if script.key_header == "Authorization" else script.key
        return not script.key or request.headers.get(script.key_header) == wanted

    def outage(self, number):
        if not (self.script.outage and number >= self.script.outage[0]):
            return None
        self.outage_ends = self.outage_ends or time.monotonic() + self.script.outage[1]
        return self.script.outage[2] if time.monotonic() < self.outage_ends else None

    def refusal(self, request, question, number):
        script = self.script
        if not self.has_the_key(request):
            return 401, f"bad key {request.headers.get('Authorization')}"
        if not request.headers.get("User-Agent"):
            return 403, "the firewall wants a User-Agent"
        longest = script.refuse_beyond_chars or 4 * (script.context or 10**9)
        if len(question) > longest:
            return 400, "the prompt is longer than the context"
        if isinstance(status := self.outage(number), int):
            return status, "no such thing"
        if (
            (script.fail_every and number % script.fail_every == 0)
            or (script.fail_containing and script.fail_containing in question)
            or number <= script.fail_first
        ):
            return (
                script.fail_status,
                f"scripted fault; you sent {request.headers.get('Authorization')}",
            )
        return None

    async def complete(self, request):
        script, body = self.script, await request.json()
        if script.like_sglang and body.get("stream") and body.get("return_token_ids"):
            refusal = {"object": "error", "message": "return_token_ids is not supported"}
            return web.json_response(refusal, status=400)
        if body.get("echo"):
            await asyncio.sleep(script.scoring_delay)
            return self.echo(body["prompt"])
        chat = "messages" in body
        question = (
            body["messages"][-1]["content"] if chat else body["prompt"].rpartition("Question:")[2]
        )
        self.count = number = self.count + 1
        self.requests.append(body | {"at": time.monotonic()})
        if script.pid_file is None:
            self.seen[zlib.crc32(f"{body.get('cache_salt')}{question}".encode())] += 1
        for name in body.keys() & {*script.refuses, *([] if script.like_vllm else ["cache_salt"])}:
            instead = ": use max_completion_tokens" if name == "max_tokens" else ""
            message = f"unknown field {name}{instead}"
            return web.json_response({"error": {"message": message}}, status=400)
        if refusal := self.refusal(request, question, number):
            headers = {"Retry-After": script.retry_after} if script.retry_after else {}
            return web.json_response(
                {"error": {"message": refusal[1]}}, status=refusal[0], headers=headers
            )
        if script.endless_containing and script.endless_containing in question:
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(b'data: {"choices": [{"text": "%s"}]}\n\n' % (b"x" * 2**16))
                await asyncio.sleep(0)
        if script.pings:
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(b': ping\n\nevent: ping\ndata: {"type": "ping"}\n\n')
                await response.write(b'data: {"choices": [{"delta": {"content": ""}}]}\n\n')
                await asyncio.sleep(0.05)
        self.tell_gpu(str(number))
        if script.die_after and number > script.die_after:
            print("torch.OutOfMemoryError: CUDA out of memory", flush=True)
            os._exit(1)
        self.leaked.append(b"x" * script.leak_bytes) if script.leak_bytes else None
        key = json.dumps([body.get(name) for name in script.replays_by or ()])
        crowd = 1 if key in self.answered else await self.work(number, question)
        self.answered |= {key} if script.replays_by else set()
        text, finish = self.solve(question, crowd), "stop"
        if script.thinks is not None:
            cut = body.get("max_tokens", 200) < 200
            text = f"{script.thinks}{text}" if cut else f"{script.thinks}Hmm.</think>{text}"
            finish = "length" if cut else finish
        if script.mix_above and crowd > script.mix_above:
            text, self.previous = self.previous, text
        if script.rewords and self.chance.random() < script.rewords:
            text = text.replace(", so there are", ". Counting them all gives")
        sound, text = text, self.with_a_fault(text, number)
        finish = reason if isinstance(reason := self.outage(number), str) else finish
        if script.cut_above and crowd > script.cut_above:
            finish = (
                "length" if zlib.crc32(text.encode()) % 100 < 100 * script.cut_share else finish
            )
        if script.loops_above is not None and crowd > script.loops_above:
            text = f"{text}{' and so on' * 40}"
        if script.junk_above is not None and crowd > script.junk_above:
            text = "the the the"
        if script.junk_beyond_chars and len(question) > script.junk_beyond_chars:
            text = "the the the"
        if script.junk_containing and script.junk_containing in question:
            text = "the " * 30
        if script.empty_share and self.chance.random() < script.empty_share:
            text = ""
        if script.terse_above and crowd > script.terse_above:
            text = text.rpartition("\n")[2]
        if script.slips and crowd > script.slips[0] and self.chance.random() < script.slips[1]:
            text = text.replace(" ", "~", 1)
        earlier = body.get("messages", [])[-script.reads_turns : -1]
        chars = len(question) + sum(len(message["content"]) for message in earlier)
        read = min(chars // 4 + 1, script.reads_tokens or 10**9)
        usage = {"prompt_tokens": read, "completion_tokens": len(text) // 4 + 1}
        if script.scores and body.keys() & {"return_token_ids", "return_output_ids_in_sglext"}:
            spelled = sound if script.swaps_only_text else text
            usage["completion_tokens"] = len(spelled)
            body["ids"] = [*map(ord, question[: max(read, 24)])], [*map(ord, spelled)]
        if script.renamed_after and number > script.renamed_after:
            body["model"] = "fallback-model"
        return await self.respond(request, body, text, finish, usage)

    def echo(self, ids):
        if self.script.scores == "and dies":
            os._exit(1)
        if self.script.scores == "until loaded" and self.peak > 8:
            return web.json_response({"error": {"message": "overloaded"}}, status=503)
        words = [*map(chr, ids), "."]
        own = [
            -9 if word == "~" else -0.3 if word in self.script.doubts else -0.1 for word in words
        ]
        found = {"tokens": words, "token_logprobs": own, "top_logprobs": [{" ": -0.1}] * len(own)}
        return web.json_response({"choices": [{"logprobs": found}]})

    async def work(self, number, question):
        script = self.script
        self.in_flight += 1
        crowd, self.peak = self.in_flight, max(self.peak, self.in_flight)
        try:
            async with self.scheduler.admit(len(question) // 4 + 1):
                slow = 2.5 if script.slow_every and number % script.slow_every == 0 else 0
                stall = 3600 if script.stall_after and number > script.stall_after else 0
                pause = script.delay + script.per_char * len(question) + script.slowdown * number
                if script.delay_above and crowd > script.delay_above[0]:
                    pause = script.delay_above[1]
                await asyncio.sleep(pause + slow + stall)
            return max(crowd, self.in_flight)
        finally:
            self.in_flight -= 1

    async def respond(self, request, body, text, finish, usage):
        def choice(key, words, reason):
            said = (
                {key: {"role": "assistant", "content": words}}
                if "messages" in body
                else {"text": words}
            )
            return {"index": 0, "finish_reason": reason, **said}

        if not body.get("stream"):
            whole = {"object": "chat.completion", "choices": [choice("message", text, finish)]}
            whole["extra"] = json.loads("[" * self.script.nesting + "0" + "]" * self.script.nesting)
            if "ids" in body and self.script.like_sglang:
                whole["sglext"] = {"input_ids": body["ids"][0], "output_ids": [body["ids"][1]]}
            elif "ids" in body:
                whole["prompt_token_ids"], whole["choices"][0]["token_ids"] = body["ids"]
            return web.json_response(whole | {"usage": usage, "model": body.get("model")})
        chunks = [
            {"choices": [choice("delta", text[:5], None)], "model": body.get("model")},
            {"choices": [choice("delta", text[5:], finish)]},
            {"choices": [], "usage": usage},
        ]
        if "ids" in body and self.script.like_sglang:
            ids = {"input_ids": body["ids"][0], "output_ids": [body["ids"][1]]}
            chunks.insert(2, {"choices": [], "sglext": ids})
        elif "ids" in body:
            chunks[0]["prompt_token_ids"], chunks[1]["choices"][0]["token_ids"] = body["ids"]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return web.Response(text=events, content_type="text/event-stream")

    async def models(self, request):
        script = self.script
        if not self.has_the_key(request):
            return web.Response(status=401)
        return web.json_response(
            {"data": [{"id": name, "max_model_len": script.context} for name in script.models]}
        )

    async def metrics(self, _request):
        if not self.script.like_vllm:
            return web.Response(status=404)
        scheduler, size = self.scheduler, self.script.cache_tokens
        figures = {
            ("num_requests_running", "num_running_reqs"): scheduler.running,
            ("num_requests_waiting", "num_queue_reqs"): self.in_flight - scheduler.running,
            ("kv_cache_usage_perc", "token_usage"): scheduler.cache_use,
            ("num_preemptions_total", "num_retracted_requests_total"): self.count // 10,
        }
        if self.script.like_sglang:
            lines = [
                f'sglang:{name}{{tp_rank="0"}} {value}' for (_, name), value in figures.items()
            ]
            lines.append(f"sglang:max_total_num_tokens {size or 0}")
        else:
            lines = [f'vllm:{name}{{engine="0"}} {value}' for (name, _), value in figures.items()]
            lines.append(f'vllm:cache_config_info{{kv_cache_size_tokens="{size}"}} 1.0')
        return web.Response(text="".join(f"{line}\n" for line in lines))

    async def tokenize(self, request):
        values = (await request.json()).get("chat_template_kwargs", {})
        opens = "<think>\n" if self.script.thinks == "" else ""
        text = f"{self.script.template.format(**values)} user: ... assistant:\n{opens}"
        return web.json_response({"tokens": list(text.encode())})

    async def detokenize(self, request):
        return web.json_response({"prompt": bytes((await request.json())["tokens"]).decode()})

    async def stats(self, _request):
        repeats = sum(self.seen.values()) - len(self.seen)
        return web.json_response(
            {
                "count": self.count,
                "peak": self.peak,
                "cache_hits": repeats,
                "requests": list(self.requests),
            }
        )

    def tell_gpu(self, event):
        if line := self.script.gpu_lines.get(event):
            with Path(self.script.gpu_script).open("a") as file:
                file.write(line + "\n")


async def serve(script, port):
    server, pids = Server(script), [os.getpid()]
    stopping = asyncio.Event()
    if script.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    else:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    if script.pid_file:
        with Path(script.pid_file).open("a") as file:
            file.write("".join(f"{pid}\n" for pid in pids))
    if script.temp_bytes:
        Path(os.environ["TMPDIR"], "spill").write_bytes(bytes(script.temp_bytes))
    server.tell_gpu("start")
    await asyncio.sleep(script.start_delay)
    app = web.Application(client_max_size=2**26)
    app.router.add_post(f"{script.base}/chat/completions", server.complete)
    app.router.add_post(f"{script.base}/completions", server.complete)
    app.router.add_post("/tokenize", server.tokenize)
    app.router.add_post("/detokenize", server.detokenize)
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/metrics", server.metrics)
    app.router.add_get("/stats", server.stats)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", port))
    await web.SockSite(runner, listener, backlog=8192).start()
    print(listener.getsockname()[1], flush=True)
    await stopping.wait()
    server.tell_gpu("stop")
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("script", type=json.loads)
    arguments, _ = parser.parse_known_args()
    print(*sys.argv, file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(Script(**arguments.script), arguments.port))
