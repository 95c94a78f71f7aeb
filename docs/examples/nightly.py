"""A batch job that survives any stop: each chunk's results appear with one rename."""

import argparse
import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHUNK = 16

parser = argparse.ArgumentParser()
parser.add_argument("--in", dest="source", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--base-url", required=True)
options = parser.parse_args()


def answer(request):
    call = urllib.request.Request(
        f"{options.base_url}/chat/completions",
        json.dumps(request["body"]).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(call) as response:
        text = json.load(response)["choices"][0]["message"]["content"]
    return json.dumps({"id": request["custom_id"], "answer": text}) + "\n"


requests = [json.loads(line) for line in options.source.read_bytes().splitlines()]
options.out.mkdir(exist_ok=True)
with ThreadPoolExecutor(CHUNK) as pool:
    for start in range(0, len(requests), CHUNK):
        shard = options.out / f"part-{start:08}.jsonl"
        if shard.exists():
            continue
        with shard.with_suffix(".tmp").open("w") as draft:
            draft.writelines(pool.map(answer, requests[start : start + CHUNK]))
            draft.flush()
            os.fsync(draft.fileno())
        shard.with_suffix(".tmp").rename(shard)
