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
from tests.night.batches import is_right
from tests.support import ROOT

SAVED = ROOT / "tests" / "saved" / "0.2.0"
PINNED = json.loads((SAVED / "verdicts.json").read_text())
ANSWERS_ONLY = ["--set=gates.max_throughput_drop=1", "--set=gates.max_latency_rise=1000"]
"""The test servers of two saved runs need not have had the same speed."""
each_comparison = pytest.mark.parametrize(
    "pinned", PINNED["comparisons"], ids=lambda each: f"{each['old']}, {each['new']}"
)


@pytest.fixture(autouse=True)
def beside_their_baselines(saved_runs, monkeypatch):
    monkeypatch.chdir(saved_runs)


@pytest.mark.parametrize("name", PINNED["runs"])
def test_each_gate(name):
    folder = Path(name)
    verdicts = judge_again(read_run(folder), read_session(folder), folder)
    for kind, labels in PINNED["runs"][name].items():
        assert [each.label for each in verdicts if each.verdict == kind] == labels.split()


@each_comparison
@pytest.mark.parametrize(("form", "suffix"), [("folders", ""), ("files", "/baseline.json")])
def test_compare(pinned, form, suffix):
    sides = [pinned["old"] + suffix, pinned["new"] + suffix]
    assert main(["compare", *sides, *ANSWERS_ONLY]) == pinned[form]


@each_comparison
def test_the_tuner(pinned):
    folders = [Path(pinned["old"]), Path(pinned["new"])]
    saved = list(map(read_run, folders))
    last = min(len(run.stages) for run in saved)
    stages = map(StageEvidence, saved, [last, last], folders)
    quality = judge_quality(*stages, saved[0].settings)
    found = "fail" if quality.loss.failed else "changed" if quality.change else "pass"
    assert found == pinned["tune"]


def test_a_night_that_was_killed_goes_on_under_its_rehearsal(project, serve, saved_runs):
    shutil.copytree(SAVED / "night", project.path, dirs_exist_ok=True)
    project.batchgpu("status", "answers.parquet").expect(0, "Killed: 7 done")
    server = serve()
    files = ["--input=rows.jsonl", "--output=answers.parquet"]
    rehearsal = f"--rehearsal={saved_runs}/rehearsal"
    project.batchgpu("run", rehearsal, *files, f"--url={server.url}").expect(0, "12 done")
    rows = pyarrow.parquet.read_table(project.path / "answers.parquet").to_pylist()
    assert list(map(is_right, rows)) == [True] * 12
    assert server.stats["count"] == 5 + 1  # The rest, and a canary.
