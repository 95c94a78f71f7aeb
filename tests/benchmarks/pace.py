"""How fast ``run`` and ``audit`` get through records, each beside its peer.

``pace run COMMIT`` runs a batch against a server that answers at once, by turns with that commit's
``batchgpu run``. ``pace audit`` audits a million rows, by turns with a bare pass that parses them.
"""

import json
import subprocess
import sys
from functools import partial

from tests.benchmarks.common import RUNS, by_turns, cost_of, paced_server, scratch_project, show
from tests.night.batches import batch
from tests.support import ROOT

RECORDS, ROWS = 50_000, 1_000_000
BATCHGPU = [sys.executable, "-c", "from pytest_batchgpu.cli import main; raise SystemExit(main())"]
BARE_PASS = """
import msgspec
for name in ("in.jsonl", "out.jsonl"):
    for line in open(name, "rb"):
        msgspec.json.decode(line)
"""
FILES = ["--input=in.jsonl", "--output=out.jsonl"]


def write_copies(file, row, count):
    with file.open("w") as lines:
        lines.writelines(json.dumps(row | {"custom_id": f"r{n}"}) + "\n" for n in range(count))


def timed(project, command, source=ROOT):
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    env = project.env | {"PYTHONPATH": str(source)}
    return cost_of(subprocess.Popen(command, cwd=project.path, env=env, **quiet))


def compare(count, trials):
    rows = [
        [name, f"{s:.2f}", f"{count / s:,.0f}", f"{cpu_s:.2f}", f"{peak_mb:.0f}"]
        for name, (s, cpu_s, peak_mb) in by_turns(trials).items()
    ]
    show([f"median of {RUNS}", "s", "records/s", "CPU s", "peak MB"], *rows)


def run(project, url, commit):
    write_copies(project.path / "in.jsonl", *batch(1), RECORDS)
    archive = subprocess.check_output(["git", "archive", "--prefix=old/", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=project.path, check=True)

    def afresh(source):
        (project.path / "out.jsonl").unlink(missing_ok=True)
        return timed(project, [*BATCHGPU, "run", *FILES, f"--url={url}"], source)

    compare(RECORDS, {"now": lambda: afresh(ROOT), commit: lambda: afresh(project.path / "old")})


def audit(project, url):
    project.write("in.jsonl", batch(1))
    project.batchgpu("run", *FILES, f"--url={url}").expect(0)
    for file in (project.path / "in.jsonl", project.path / "out.jsonl"):
        # Our own id holds a hash of the first row, by which every copy would be stale.
        write_copies(file, json.loads(file.read_text()) | {"id": "another job's"}, ROWS)
    commands = {"audit": [*BATCHGPU, "audit", *FILES], "bare": [sys.executable, "-c", BARE_PASS]}
    compare(ROWS, {name: partial(timed, project, each) for name, each in commands.items()})


with scratch_project() as scratch, paced_server() as origin:
    {"run": run, "audit": audit}[sys.argv[1]](scratch, origin, *sys.argv[2:])
