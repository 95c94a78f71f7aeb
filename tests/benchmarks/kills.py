"""Table to table under 1,000 kills: in plain work, and in each step that rewrites the journal.

Each round sets a job up, kills it some times, lets it finish, and checks every row.
"""

import random
import shutil
import signal
import time

import pyarrow.parquet

from tests.benchmarks.common import scratch_project, show
from tests.night.batches import as_version_0_1_saved_it, batch, is_right, sums
from tests.support import FakeServer, read_jsonl, stages

RECORDS = 3000
KILLS = 250
KILLS_A_ROUND = 5
JOB = ["run", "--input=in.jsonl", "--output=night/out.parquet", "--batch-size=64"]
chance = random.Random(0)


def working(project, server):
    project.write("in.jsonl", rows := sums(RECORDS))
    return rows, []


def migrating(project, server):
    project.write("in.jsonl", lines := batch(RECORDS))
    project.batchgpu(*JOB, f"--url={server.url}").expect(0)
    saved = {row["custom_id"]: row for row in read_jsonl(journal)}
    half = [saved[line["custom_id"]] for line in lines[: RECORDS // 2]]
    shutil.rmtree(journal.parent)
    project.write(journal, as_version_0_1_saved_it(lines, half))
    return lines, []


def taking_in_an_edited_input(project, server):
    project.write("in.jsonl", sums(RECORDS))
    project.batchgpu(*JOB, f"--url={server.url}").expect(0)
    rows = sums(RECORDS, first=RECORDS // 3)
    for row in rows[:300]:
        row["question"] += " more"
    chance.shuffle(rows)
    project.write("in.jsonl", rows)
    return rows, []


def repairing(project, server):
    """The rows were saved unverified, with a stretch of swapped ones."""
    project.write("in.jsonl", rows := sums(RECORDS))
    with FakeServer(delay=0.002, faults=[["swapped", 0.5, 1000, 2000]]) as faulty:
        project.batchgpu(*JOB, f"--url={faulty.url}").expect(0)
    return rows, ["--rehearsal=run"]


def kill(project, arguments):
    """Kill it at random, or as it begins a rewrite. Return whether that landed, and in one."""
    for draft in drafts():
        draft.unlink()
    process = project.start("batchgpu", *arguments)
    deadline = time.monotonic() + chance.uniform(0.3, 2)
    waits_for_a_rewrite = chance.random() < 0.5
    while process.poll() is None and time.monotonic() < deadline:
        if waits_for_a_rewrite and drafts():
            time.sleep(chance.uniform(0, 0.01))
            break
        time.sleep(0.001)
    process.kill()
    landed = project.finish(process).status == -signal.SIGKILL
    if journal.exists() and chance.random() < 0.3:
        with journal.open("r+b") as file:  # As a power cut would.
            file.truncate(max(0, journal.stat().st_size - chance.randrange(1, 700)))
    return landed, landed and bool(drafts())


def drafts():
    return list(journal.parent.glob(".*"))


def trial(project, server, set_up):
    landed = in_a_rewrite = rounds = most_wrong = 0
    while landed < KILLS:
        shutil.rmtree(journal.parent, ignore_errors=True)
        given, options = set_up(project, server)
        arguments = [*JOB, f"--url={server.url}", *options]
        for _ in range(KILLS_A_ROUND):
            was_killed, left_a_draft = kill(project, arguments)
            landed += was_killed
            in_a_rewrite += left_a_draft
        project.batchgpu(*arguments).expect(0)
        rows = pyarrow.parquet.read_table(journal.with_suffix("")).to_pylist()
        ids = [row.get("id") or row["custom_id"] for row in rows]
        assert ids == [row.get("id") or row["custom_id"] for row in given]
        wrong = sum(not is_right(row | {"id": id_}) for id_, row in zip(ids, rows, strict=True))
        most_wrong = max(most_wrong, wrong)
        rounds += 1
    return [set_up.__name__.replace("_", " "), rounds, landed, in_a_rewrite, most_wrong]


with scratch_project() as scratch, FakeServer(delay=0.02) as healthy:
    journal = scratch.path / "night" / "out.parquet.journal"
    sample = scratch.write("sample.jsonl", sums(200, first=10**6))
    scratch.gate(url=healthy.url, dataset=sample, stage=stages((200, 8), (200, 64))).expect(0)
    steps = working, migrating, taking_in_an_edited_input, repairing
    show(
        ["while", "rounds", "kills", "in a rewrite", "most wrong rows"],
        *(trial(scratch, healthy, each) for each in steps),
    )
print("After each round, every row was in the table once, in its place.")
