"""Time and memory of ``run`` and ``audit`` on a million records, and a report on 100,000.

``million KIND...`` runs only some of lines, table, embeddings, wide and report. ``wide`` is
1,100 Parquet rows of 500 KB.
"""

import json
import subprocess
import sys

from tests.benchmarks.common import cost_of, scratch_project, show
from tests.night.batches import batch
from tests.support import FAKES, FakeServer, stages

RECORDS = 1_000_000
WRITE_A_TABLE = f"""
import pyarrow.parquet
ids = [f"request-{{n}}" for n in range({RECORDS})]
questions = [f"Ada has {{n}} pens and buys 2" for n in range({RECORDS})]
pyarrow.parquet.write_table(pyarrow.table({{"id": ids, "question": questions}}), "in.parquet")
"""
"""In a process of its own, because a child's peak memory starts at its parent's."""
WRITE_WIDE_ROWS = """
import os, sys, pyarrow.parquet
name, column, page_rows = sys.argv[1:]
columns = {"id": list(range(1100)), "question": ["Ada has 3 pens and buys 2"] * 1100}
columns[column] = [os.urandom(236_000).hex(" ", 8) for _ in range(1100)]
pyarrow.parquet.write_table(pyarrow.table(columns), name, write_batch_size=int(page_rows))
"""


def measure(project, server, source, output):
    files = [f"--input={source}", f"--output={output}"]
    run = ["run", *files, f"--url={server.url}"]
    rows = [[f"{source} to {output}", "s", "peak MB"]]
    for name, arguments in {"run": run, "run, all done": run, "audit": ["audit", *files]}.items():
        cost = cost_of(project.start("batchgpu", *arguments, stdout=subprocess.DEVNULL))
        rows.append([name, f"{cost.seconds:.1f}", f"{cost.peak_mb:.0f}"])
    show(*rows)


def write_requests(project, request):
    with (project.path / "in.jsonl").open("w") as file:
        file.writelines(
            json.dumps(request | {"custom_id": f"request-{n}"}) + "\n" for n in range(RECORDS)
        )


def lines(project):
    write_requests(project, *batch(1))
    with FakeServer(delay=0) as server:
        measure(project, server, "in.jsonl", "out.jsonl")


def table(project):
    subprocess.run([sys.executable, "-c", WRITE_A_TABLE], cwd=project.path, check=True)
    with FakeServer(delay=0) as server:
        measure(project, server, "in.parquet", "out.parquet")


def embeddings(project):
    """Vectors of 384 numbers, in base64, as the openai SDK asks for them."""
    body = {"model": "m", "input": "Where is order 1?", "encoding_format": "base64"}
    write_requests(project, {"url": "/v1/embeddings", "body": body})
    with FakeServer([sys.executable, FAKES / "routes_server.py", '{"delay": 0}']) as server:
        measure(project, server, "in.jsonl", "out.parquet")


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
