"""Table to table under 1,000 random kills, some with the end of the journal cut off."""

import time

import pyarrow.parquet

from tests.benchmarks.common import scratch_project
from tests.night.batches import is_right, kill_at_random, sums
from tests.support import FakeServer

RECORDS, KILLS, KILLS_AT_THE_END = 12_000, 1000, 50

with scratch_project() as project, FakeServer(delay=0.02) as server:
    project.write("in.jsonl", sums(RECORDS))
    project.configure(url=server.url)
    output, journal = project.path / "out.parquet", project.path / "out.parquet.journal"
    arguments = ["run", "--config=pyproject.toml", "--input=in.jsonl", f"--output={output}"]

    def check():
        rows = pyarrow.parquet.read_table(output).to_pylist()
        assert [row["id"] for row in rows if is_right(row)] == [row["id"] for row in sums(RECORDS)]

    landed = kill_at_random(project, [*arguments, "--batch-size=8"], journal, KILLS)
    saved = journal.read_bytes().count(b"\n")
    project.batchgpu(*arguments).expect(0)
    check()
    print(f"{landed} kills landed, over the first {saved:,} of {RECORDS:,} records.")

    began, whole = time.monotonic(), 0
    project.batchgpu(*arguments).expect(0)
    writing_s = time.monotonic() - began
    for number in range(KILLS_AT_THE_END):
        output.unlink(missing_ok=True)
        process = project.start("batchgpu", *arguments)
        time.sleep(writing_s * (0.6 + 0.5 * number / KILLS_AT_THE_END))
        process.kill()
        project.finish(process)
        if output.exists():
            whole += 1
            check()
    print(f"Of {KILLS_AT_THE_END} kills around the table's writing, {whole} left it whole.")
    print("The others left none. Each record is in it once, with its own answer.")
