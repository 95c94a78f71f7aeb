"""Runs that version 0.2.0 saved, healthy and faulty, get the verdicts that it gave them."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from pytest_batchgpu.checks.conclusion import judge_again
from pytest_batchgpu.cli import main
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.tune.quality import judge_quality
from tests.night.batches import is_right, sums
from tests.support import ROOT

SAVED = ROOT / "tests" / "saved" / "0.2.0"
PINNED = json.loads((SAVED / "verdicts.json").read_text())
ANSWERS_ONLY = ["--set=gates.max_throughput_drop=1", "--set=gates.max_latency_rise=1000"]
"""The test servers of two saved runs need not have had the same speed."""
SEEN_SINCE = {"terse": ["fidelity[stage2]"]}
OVER_THE_MARGIN = "a-little-less-accurate"
"""Today's rules find more in these two than that version's did."""
each_comparison = pytest.mark.parametrize(
    "pinned", PINNED["comparisons"], ids=lambda each: f"{each['old']}, {each['new']}"
)


@pytest.fixture(autouse=True)
def beside_their_baselines(saved_runs, monkeypatch):
    monkeypatch.chdir(saved_runs)


def labels_of(name, *kinds):
    return [label for kind in kinds for label in PINNED["runs"][name][kind].split()]


@pytest.mark.parametrize("name", PINNED["runs"])
def test_each_gate_of_a_run_whose_report_is_gone(name):
    folder = Path(name)
    verdicts = judge_again(read_run(folder), read_session(folder), folder)
    failing = {each.label for each in verdicts if each.failed}
    passing = {each.label for each in verdicts if each.verdict == "pass"}
    assert failing == {*labels_of(name, "fail"), *SEEN_SINCE.get(name, [])}
    assert passing == {*labels_of(name, "pass")} - failing


def test_a_pass_that_todays_rules_would_not_give_stands_also_as_a_rehearsal(project, serve):
    shutil.copytree(SAVED.with_name("format-1-with-tables") / "run", project.path / "run")
    run = json.loads((project.path / "run" / "run.json").read_text())
    run["settings"].setdefault("gates", {})["max_accuracy_drop"] = 0.001
    project.write("run/run.json", json.dumps(run))
    project.batchgpu("report", "run").expect(0)
    project.batchgpu("report", "run", "--set=gates.max_p99=1h").expect(0)
    project.batchgpu("report", "run", "--set=gates.max_accuracy_drop=0.2%").expect(1)
    project.batchgpu("report", "run").expect(0)
    project.write("rows.jsonl", sums(3))
    files = ["--input=rows.jsonl", "--output=out.csv", f"--url={serve().url}"]
    project.batchgpu("run", "--rehearsal=run", *files).expect(0)

    (project.path / "run" / "report.first.json").unlink()
    (project.path / "run" / "report.json").unlink()
    project.batchgpu("report", "run").expect(1, "INCONCLUSIVE")


@each_comparison
@pytest.mark.parametrize(("form", "suffix"), [("folders", ""), ("files", "/baseline.json")])
def test_compare(pinned, form, suffix):
    sides = [pinned["old"] + suffix, pinned["new"] + suffix]
    status = 1 if pinned["new"] == OVER_THE_MARGIN else pinned[form]
    assert main(["compare", *sides, *ANSWERS_ONLY]) == status


@each_comparison
def test_the_tuner(pinned):
    folders = [Path(pinned["old"]), Path(pinned["new"])]
    saved = list(map(read_run, folders))
    last = min(len(run.stages) for run in saved)
    stages = map(StageEvidence, saved, [last, last], folders)
    quality = judge_quality(*stages, saved[0].settings)
    found = "fail" if quality.loss.failed else "changed" if quality.change else "pass"
    assert found == ("fail" if pinned["new"] == OVER_THE_MARGIN else pinned["tune"])


def test_a_night_that_was_killed_goes_on_under_its_rehearsal(project, serve, saved_runs):
    shutil.copytree(SAVED / "night", project.path, dirs_exist_ok=True)
    project.batchgpu("status", "answers.parquet").expect(0, "Killed: 7 done")
    server = serve()
    files = ["--input=rows.jsonl", "--output=answers.parquet"]
    rehearsal = f"--rehearsal={saved_runs}/rehearsal"
    project.batchgpu("run", rehearsal, *files, f"--url={server.url}").expect(0, "12 done")
    rows = pyarrow.parquet.read_table(project.path / "answers.parquet").to_pylist()
    assert list(map(is_right, rows)) == [True] * 12
    status = json.loads(project.batchgpu("status", "answers.parquet", "--json").output)
    checks = status["verification"]["checked"]["asking again"] + status["rehearsed"]["canaries"]
    assert status["changes"]["kept"] == 7
    assert server.stats["count"] == 5 + checks + 1  # One asks whether it gives token ids.
