"""Verified nights on real models' saved answers to GSM8K: healthy ones, and ones that go bad.

A healthy engine gives each question either of two hosts' answers, as one does whose batch changes.
``nights HEALTHY SEEDS`` runs so many healthy nights of each kind, and so many of each fault.
"""

import itertools
import json
import statistics
import sys

from tests.benchmarks.common import scratch_project, show
from tests.support import DATA, FakeServer, Project, read_jsonl, stages

RECORDS = 20_000
QUESTIONS = DATA / "gsm8k" / "test.jsonl"
ANSWERS = [DATA / "outputs" / f"llama-3.1-405b-host-{host}.jsonl" for host in "ab"]
ONSETS = {"start": (1, None), "half-way": (RECORDS // 2, None), "growing": (1, -RECORDS)}


def engine(seed, *faults):
    replay = [QUESTIONS, ANSWERS[0]]
    return FakeServer(delay=0, replay=replay, or_replay=ANSWERS[1], seed=seed, faults=faults)


def night(project, rehearsal, seed, *faults):
    """Return the exit status, the requests beyond one for each row, and the status."""
    with engine(seed, *faults) as server:
        files = ["--input=in.jsonl", "--output=night/out.jsonl", f"--url={server.url}"]
        code = project.batchgpu("run", f"--rehearsal={rehearsal}", *files).status
        extra = server.stats["count"] - RECORDS
    return code, extra, json.loads(project.batchgpu("status", "night/out.jsonl", "--json").output)


def begin(project, seed):
    """New ids give each night a sample of its own."""
    for file in project.path.glob("night/*"):
        file.unlink()
    asked = itertools.islice(itertools.cycle(questions), RECORDS)
    rows = [{"id": f"{seed}-{n}", "question": f"Row {n}\n\n{q}"} for n, q in enumerate(asked)]
    project.write("in.jsonl", rows)


def bad_share(project):
    rows = read_jsonl(project.path / "night" / "out.jsonl")
    answered = [(row["question"].partition("\n\n")[2], row["output"]) for row in rows]
    return sum(pair not in own for pair in answered if pair[1] is not None) / RECORDS


def healthy(project, nights):
    table = [["requests", "nights", "not exit 0", "extra requests", "most", "widest bound"]]
    for kind in ("greedy", "sampled"):
        found = []
        for seed in range(1, nights + 1):
            begin(project, seed)
            found.append(night(project, kind, seed))
        extra = [each / RECORDS for _, each, _ in found]
        bound = max(status["bounds"]["bad_records"] or 1 for *_, status in found)
        costs = f"{statistics.median(extra):.1%}", f"{max(extra):.1%}"
        table.append([kind, nights, sum(code != 0 for code, *_ in found), *costs, f"{bound:.2%}"])
    show(*table)


def faulty(project, seeds):
    table = [["fault", "share", "nights", "stopped", "over 1% bad", "most bad", "after a repair"]]
    for kind, share in itertools.product(("swapped", "looping", "refused"), (0.02, 0.05, 0.1)):
        delivered, repaired = [], []
        for seed, onset in enumerate([*ONSETS.values()] * seeds, round(1000 * share)):
            begin(project, f"{kind}{seed}")
            code, *_ = night(project, "greedy", seed, [kind, share, *onset])
            if code == 3:
                assert night(project, "greedy", seed)[0] == 0
            (repaired if code == 3 else delivered).append(bad_share(project))
        over = sum(each > 0.01 for each in delivered + repaired)
        most = (f"{max(each):.2%}" if each else "" for each in (delivered, repaired))
        table.append([kind, f"{share:.0%}", seeds * len(ONSETS), len(repaired), over, *most])
    show(*table)


if __name__ == "__main__":
    Project.may_fork = True  # Nothing here is timed.
    questions = [row["question"] for row in read_jsonl(QUESTIONS)]
    own = {(questions[row["index"]], row["output"]) for file in ANSWERS for row in read_jsonl(file)}
    nights, seeds = map(int, sys.argv[1:] or (20, 3))
    with scratch_project() as scratch:
        for name, sampling in {"greedy": {}, "sampled": {"temperature": 0.7}}.items():
            with FakeServer(replay=[QUESTIONS, ANSWERS[0]], or_replay=ANSWERS[1]) as server:
                plan = stages((500, 50), (500, 256))
                settings = {"dataset": QUESTIONS, "stage": plan, "sampling": sampling}
                scratch.gate(url=server.url, out=name, **settings).expect(0)
        if nights:
            healthy(scratch, nights)
        if seeds:
            faulty(scratch, seeds)
