"""A job that reads a spreadsheet of tickets, builds its own prompts, and saves each label."""

import csv
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

source, output, base_url = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]


def classify(ticket):
    saved = output / f"{ticket['Ticket ID']}.jsonl"
    if saved.exists():
        return
    prompt = f"Answer with one word, billing or shipping.\n{ticket['Ticket Text']}"
    call = urllib.request.Request(
        f"{base_url}/chat/completions",
        json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": 8}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(call) as response:
        label = json.load(response)["choices"][0]["message"]["content"].strip().lower()
    draft = saved.with_suffix(".tmp")
    draft.write_text(json.dumps({"Ticket ID": ticket["Ticket ID"], "label": label}) + "\n")
    draft.rename(saved)


output.mkdir(exist_ok=True)
with source.open(encoding="utf-8-sig", newline="") as file, ThreadPoolExecutor(16) as pool:
    list(pool.map(classify, csv.DictReader(file, delimiter=";")))
