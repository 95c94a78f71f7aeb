"""Batches of sums, and a check of their results that shares no code with the product."""

import csv
import hashlib
import io
import json
import random
import signal
import time

from tests.support import read_jsonl


def batch(count):
    return [
        {
            "custom_id": f"r{n}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": "fake-model",
                "messages": [{"role": "user", "content": f"Ada has {n} pens and buys 2"}],
            },
        }
        for n in range(count)
    ]


def sums(count, first=0):
    """Rows of a table. Each has a sum of its own, so that no answer fits two."""
    return [
        {"id": f"r{n}", "question": f"Ada has {n} pens and buys 2", "shelf": n % 7}
        for n in range(first, first + count)
    ]


def is_right(row):
    return row["output"].split()[-1] == str(int(row["id"][1:]) + 2)


def as_csv(rows):
    """As a spreadsheet holds them: capital letters, and JSON in the cells that nest."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=";")
    writer.writerow(name.title() for name in rows[0])
    for row in rows:
        writer.writerow(
            json.dumps(cell) if isinstance(cell, dict) else cell for cell in row.values()
        )
    return text.getvalue()


def assert_each_answered_once(output, count):
    answers = [
        (row["custom_id"], row["response"]["body"]["choices"][0]["message"]["content"].split()[-1])
        for row in read_jsonl(output)
    ]
    assert sorted(answers) == sorted((f"r{n}", str(n + 2)) for n in range(count))


def as_version_0_1_saved_it(lines, results):
    """Return the text of a journal with the tag batchgpu1, for results in the lines' order."""
    digest = hashlib.sha256()
    compact = {"separators": (",", ":")}
    for position, line in enumerate(lines):
        request = [position, line["custom_id"], "/v1/chat/completions", line["body"]]
        digest.update(json.dumps(request, sort_keys=True, **compact).encode())
    rows = (
        {"id": f"batchgpu1_{digest.hexdigest()[:16]}_{position}"}
        | {name: row[name] for name in ("custom_id", "response", "error")}
        for position, row in enumerate(results)
    )
    return "".join(json.dumps(row, **compact) + "\n" for row in rows)


def kill_at_random(project, arguments, output, kills, seed=0):
    """Half the kills come at any moment of a start-up, and half once the output is growing."""
    rng, landed = random.Random(seed), 0
    for _ in range(kills):
        size = output.stat().st_size if output.exists() else 0
        process = project.start("batchgpu", *arguments)
        time.sleep(rng.uniform(0, 0.3))
        if rng.random() < 0.5:
            while process.poll() is None and not (output.exists() and output.stat().st_size > size):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
        process.kill()
        landed += project.finish(process).status == -signal.SIGKILL
        if output.exists() and output.stat().st_size and rng.random() < 0.3:
            with output.open("r+b") as file:  # As a power cut would.
                file.truncate(max(0, output.stat().st_size - rng.randrange(1, 700)))
    return landed
