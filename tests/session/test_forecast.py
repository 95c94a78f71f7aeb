"""What a rehearsal measures for its window."""

import random
import sys

from tests.support import stages, stepping_server

CHUNKED_JOB = """
import json, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor

source, output, url, chunk = sys.argv[1:4] + [int(sys.argv[4])]

def ask(line):
    request = urllib.request.Request(url + "/chat/completions", json.dumps(line["body"]).encode())
    reply = json.load(urllib.request.urlopen(request))
    return {"id": line["custom_id"], "answer": reply["choices"][0]["message"]["content"]}

with open(output, "a+") as saved, ThreadPoolExecutor(8) as pool:
    saved.seek(0)
    done = {json.loads(line)["id"] for line in saved}
    lines = [line for line in map(json.loads, open(source)) if line["custom_id"] not in done]
    for first in range(0, len(lines), chunk):
        for row in pool.map(ask, lines[first : first + chunk]):
            print(json.dumps(row), file=saved, flush=True)
"""


def rehearse(project, server, tokens, window=None, **settings):
    """The dataset's answers are all short. The real input's have these numbers of tokens."""
    project.write("in.jsonl", [{"text": f"[[{each}]] item {n}"} for n, each in enumerate(tokens)])
    return project.gate(
        url=server.url,
        dataset=project.write("d.jsonl", [{"text": f"[[20]] part {n}"} for n in range(32)]),
        stage=stages((32, 8), rehearse=True),
        window={"duration": "1h", "input": "in.jsonl", **(window or {})},
        long_inputs={"time_budget": "1s"},
        **{"job": {"schedules": 0}} | settings,
    )


def soaked(run):
    return [record for record in run.records if record["step"] == "soak"]


def test_a_window_soaks_the_real_input_until_its_pace_is_known(project):
    with stepping_server(step_s=0.005) as server:
        run = rehearse(project, server, [20] * 1000).expect(0, "soak for up to 600 s")
    assert 100 <= len(soaked(run)) < 1000
    assert all(record["id"].startswith("input:") for record in soaked(run))
    assert run.report["window"]["measured_on"].startswith("soak")

    project.write("same.jsonl", (project.path / "in.jsonl").read_text())
    project.write("other.jsonl", [{"text": f"[[90]] item {n}"} for n in range(900)])
    for name, caveat in [("other.jsonl", True), ("same.jsonl", False)]:
        again = project.batchgpu("report", "run", f"--set=window.input={name}").expect(0)
        assert ("no record of this window.input was run" in again.output) == caveat


def test_a_soak_that_runs_out_of_its_budget_says_so(project):
    tokens = random.Random(0).choices([5, 100], [9, 1], k=5000)
    with stepping_server() as server:
        run = rehearse(project, server, tokens, {"soak_budget": "1s"})
    run.expect(0, "Raise window.soak_budget")
    assert len(soaked(run)) < 1000


def test_a_job_that_waits_for_each_chunk_is_timed_on_the_real_inputs_tail(project):
    """A chunk of 8 nearly always holds a long answer."""
    tokens = random.Random(0).choices([10, 80], [3, 1], k=100)
    words = [sys.executable, project.write("job.py", CHUNKED_JOB), "{input}", "{output}"]
    job = {"command": [*words, "{url}", "8"], "schedules": 0}
    with stepping_server(step_s=0.004) as server:
        run = rehearse(project, server, tokens, job=job).expect(0)
    assert "times slower than the stage" in run.gate("window")["message"]


def test_a_job_that_fails_on_the_real_input_fails_the_window(project):
    script = CHUNKED_JOB.replace(
        "def ask(line):", "def ask(line):\n    assert 'item' not in str(line)"
    )
    words = [sys.executable, project.write("job.py", script), "{input}", "{output}", "{url}", "8"]
    with stepping_server() as server:
        run = rehearse(project, server, [20] * 50, job={"command": words, "schedules": 0})
    assert run.failed == {("window", 1)}
    assert "did not get through a sample of the real input" in run.gate("window")["message"]
