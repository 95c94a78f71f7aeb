"""A batch job on Flyte 2, run locally. Chunks are tasks; DynamicBatcher packs their records.

    command = "python flyte_job.py {input} {output} {url}"

A local run keeps nothing by itself, so each task publishes its own shard.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

os.environ["FLYTE_DISABLE_TELEMETRY"] = "1"

import aiohttp
import flyte
from flyte.extras import DynamicBatcher

CHUNK = 10
source, output, url = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
requests = [json.loads(line) for line in source.read_bytes().splitlines()]
environment = flyte.TaskEnvironment(name="nightly")


async def answer_all(batch: list[dict]) -> list[str]:
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def answer(request: dict) -> str:
            async with session.post(f"{url}/chat/completions", json=request["body"]) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        return await asyncio.gather(*map(answer, batch))


batcher = DynamicBatcher(process_fn=answer_all, max_batch_size=16)


@environment.task
async def run_chunk(start: int) -> None:
    shard, chunk = output / f"part-{start}.jsonl", requests[start : start + CHUNK]
    if not shard.exists():
        answers = await asyncio.gather(*await batcher.submit_batch(chunk))
        rows = [{"id": r["custom_id"], "answer": a} for r, a in zip(chunk, answers, strict=True)]
        shard.with_suffix(".tmp").write_text("".join(json.dumps(row) + "\n" for row in rows))
        shard.with_suffix(".tmp").rename(shard)


@environment.task
async def run_all() -> None:
    async with batcher:
        await asyncio.gather(*map(run_chunk, range(0, len(requests), CHUNK)))


output.mkdir(exist_ok=True)
flyte.init()
flyte.with_runcontext(mode="local").run(run_all)
