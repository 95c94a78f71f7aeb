"""The gallery's jobs, the settings that they run under, and what the gate has to say of each."""

import re
import sys
from pathlib import Path

from tests.support import FakeServer, stages

GALLERY = Path(__file__).with_name("gallery")
LABELS = ["billing", "shipping", "other"]
WRONG_PAIRS = {"PAIRS": "as_completed"}
SUBTLE = {
    "skips_other_errors": (None, "answered 429 to id.*3 records missing"),
    "drops_refused_records": (None, "refused, with 400.*1 record missing.*save a row with an"),
    "saves_a_cut_stream": (None, "cut short.*1 record failed"),
    "appends_then_checkpoints": (None, "between write output.jsonl and rename state/next.*duplic"),
    "rewrites_in_place": (None, "between truncate output.jsonl and write output.jsonl.*lost all"),
    "repairs_in_place": (None, "between truncate output.jsonl and write output.jsonl.*lost all"),
    "invents_answers": (None, "engine was never called for it"),
    "asks_for_summaries": ({}, r"fell from 100.0%.*0.0% are right.*\{\+Summarise.*0 -> 0.7"),
    **{
        f"reduces_answers[{saves}]": ({"SAVES": saves} | WRONG_PAIRS, "another id's answer")
        for saves in ("label", "code", "fields")
    },
}
"""For each job: its variables if it works on tickets, and the diagnosis."""
RIGHT = {
    **dict.fromkeys(["good_asyncio", "good_processes", "good_sqlite"]),
    "reduces_answers[label]": {"SAVES": "label"},
}


def command(name, url="{url}"):
    name = name.partition("[")[0]
    quickly = [] if name in ("good_asyncio", "good_processes") else ["-S"]
    places = ["{input}", "{output}", url, "{state}", "{scratch}"]
    return [sys.executable, *quickly, str(GALLERY / f"{name}.py"), *places]


def on_tickets(project, count, *, gold=True):
    rows = [{"text": f"Ticket {n}: help.", "answer": LABELS[n % 3]} for n in range(count)]
    return {
        "dataset": project.write("tickets.jsonl", rows),
        "data": {} if gold else {"answer_field": ""},
        "scorer": "regex",
        "scoring": {"pattern": r"Category: (\w+)"},
    }


def gate(project, name, env=None, records=30, seed=0, settings=None, **job):
    """Return the resume gate's run on a job: on tickets if it has ``env``, or else on sums."""
    data = {} if env is None else on_tickets(project, records)
    with FakeServer(delay=0.005, classifies=True) as server:
        run = project.gate(
            "-k=resume",
            env=env,
            url=server.url,
            seed=seed,
            stage=stages((records, 4), rehearse=True),
            job={"command": command(name), "hang": "0.2s", **job},
            **data | (settings or {}),
        )
        run.calls = server.stats["count"]
    return run


def says(run, diagnosis):
    return re.search(diagnosis, run.gate("resume")["message"], re.DOTALL)
