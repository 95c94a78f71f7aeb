"""What users stored with a release opens in this version. Never regenerate these files."""

import json
import shutil

import pytest

from tests.jobs.batches import assert_each_answered_once
from tests.support import ROOT, stages

each_format = pytest.mark.parametrize(
    "saved", sorted((ROOT / "tests" / "saved").iterdir()), ids=lambda path: path.name
)


@each_format
def test_a_run_folder_is_judged_as_it_was(project, saved):
    shutil.copytree(saved / "run", project.path / "run")
    then, now = (
        json.loads((saved / "run" / "report.json").read_text()),
        project.batchgpu("report", "run").expect(0).report,
    )

    def essence(report):
        gates = [(gate["name"], gate["stage"], gate["verdict"]) for gate in report["gates"]]
        return report["verdict"], gates, [(s["correct"], s["latency_s"]) for s in report["stages"]]

    assert essence(now) == essence(then)


@each_format
def test_a_baseline_still_pairs_with_a_new_run(project, serve, saved):
    limits = {"max_throughput_drop": 1, "max_latency_rise": 1000}
    run = project.gate(
        url=serve().url,
        baseline=saved / "run" / "baseline.json",
        stage=stages((8, 4)),
        gates=limits,
    )
    assert run.expect(0).gate("baseline")["samples"] == 8


@each_format
def test_a_half_finished_job_resumes(project, serve, saved):
    shutil.copytree(saved / "job", project.path, dirs_exist_ok=True)
    server = serve()
    project.batchgpu("run", "--input=in.jsonl", "--output=out.jsonl", f"--url={server.url}").expect(
        0, "1 torn line"
    )
    assert_each_answered_once(project.path / "out.jsonl", 6)
    assert server.stats["count"] == 3
