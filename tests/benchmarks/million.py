"""Time and memory of ``run`` and ``audit`` on a million records, and a report on 100,000.

``million KIND...`` runs only some of lines, table, embeddings, wide and report. ``wide`` is
1,100 Parquet rows of 500 KB. On the second night, one row in 100 has changed.
"""

import json
import subprocess
import sys
from functools import partial

from tests.benchmarks.common import cost_of, scratch_project, show
from tests.support import FAKES, FakeServer, stages

RECORDS = 1_000_000
WRITE_A_TABLE = f"""
import sys, pyarrow.parquet
ids = [f"request-{{n}}" for n in range({RECORDS})]
bought = [sys.argv[1], *["2"] * 99]
questions = [f"Ada has {{n}} pens and buys {{bought[n % 100]}}" for n in range({RECORDS})]
pyarrow.parquet.write_table(pyarrow.table({{"id": ids, "question": questions}}), "in.parquet")
"""
"""In a process of its own, because a child's peak memory starts at its parent's."""
WRITE_WIDE_ROWS = """
import os, sys, pyarrow.parquet
name, column, page_rows = sys.argv[1:]
columns = {"id": list(range(1100)), "question": [f"Ada has {n} pens" for n in range(1100)]}
columns[column] = [os.urandom(236_000).hex(" ", 8) for _ in range(1100)]
pyarrow.parquet.write_table(pyarrow.table(columns), name, write_batch_size=int(page_rows))
"""


def measure(project, server, source, output, write_the_input=None):
    files = [f"--input={source}", f"--output={output}"]
    run = ["run", *files, f"--url={server.url}"]
    rows = [[f"{source} to {output}", "s", "CPU s", "peak MB"]]

    def add(name, arguments):
        cost = cost_of(project.start("batchgpu", *arguments, stdout=subprocess.DEVNULL))
        rows.append([name, f"{cost.seconds:.1f}", f"{cost.cpu_s:.1f}", f"{cost.peak_mb:.0f}"])

    if write_the_input:
        write_the_input(2)
        add("the first night", run)
        write_the_input(3)
    add("the second night" if write_the_input else "run", run)
    add("audit", ["audit", *files])
    show(*rows)


def write_requests(project, line_for, bought):
    with (project.path / "in.jsonl").open("w") as file:
        for n in range(RECORDS):
            line = line_for(f"Ada has {n} pens and buys {2 if n % 100 else bought}")
            file.write(json.dumps(line | {"custom_id": f"request-{n}"}) + "\n")


def lines(project):
    def line_for(text):
        return {"body": {"model": "fake-model", "messages": [{"role": "user", "content": text}]}}

    write = partial(write_requests, project, line_for)
    with FakeServer(delay=0) as server:
        measure(project, server, "in.jsonl", "out.jsonl", write)


def table(project):
    def write(bought):
        command = [sys.executable, "-c", WRITE_A_TABLE, str(bought)]
        subprocess.run(command, cwd=project.path, check=True)

    with FakeServer(delay=0) as server:
        measure(project, server, "in.parquet", "out.parquet", write)


def embeddings(project):
    """Vectors of 384 numbers, in base64, as the openai SDK asks for them."""

    def line_for(text):
        body = {"model": "m", "input": text, "encoding_format": "base64"}
        return {"url": "/v1/embeddings", "body": body}

    write = partial(write_requests, project, line_for)
    with FakeServer([sys.executable, FAKES / "routes_server.py", '{"delay": 0}']) as server:
        measure(project, server, "in.jsonl", "out.parquet", write)


def wide(project):
    """The 500 KB are only copied, or are the prompt. pyarrow's default is 1,024 rows to a page."""
    for column, page_rows in [("attachment", 10), ("question", 10), ("attachment", 1024)]:
        name = f"{column}-{page_rows}.parquet"
        write = [sys.executable, "-c", WRITE_WIDE_ROWS, name, column, str(page_rows)]
        subprocess.run(write, cwd=project.path, check=True)
        with FakeServer(delay=0, context=None, answer="Yes.") as server:
            measure(project, server, name, f"answered-{name}")


def report(project):
    with FakeServer(delay=0, mix_above=8) as server:
        plan = stages((2000, 4), (100_000, 64))
        project.configure(url=server.url, stage=plan, gates={"min_accuracy": 0})
        run = project.pytest("--gpu-stage=2", "--gpu-out=run", "--gpu-set=stage.1.batch_size=4")
    size = (run.folder / "report.html").stat().st_size
    changed = sum(len(step["became_wrong"]) for step in run.report["stages"] + run.report["steps"])
    print(
        f"report.html on {len(run.records):,} records, with {changed:,} changed answers:"
        f" {size / 1e6:.1f} MB"
    )


for trial in (lines, table, embeddings, wide, report):
    if trial.__name__ in sys.argv[1:] or not sys.argv[1:]:
        with scratch_project() as scratch:
            trial(scratch)
