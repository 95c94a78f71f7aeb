"""A run that is refused leaves no older PASS where its own verdict would be."""

import shutil

import pytest

from tests.night.batches import sums
from tests.support import FakeServer, Project, stages


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    with FakeServer() as server:
        project = Project(tmp_path_factory.mktemp("passed"))
        return project.gate(url=server.url, stage=stages((8, 4))).expect(0).folder


@pytest.fixture
def folder(project, passed):
    project.write("in.jsonl", sums(2))
    project.configure(url="http://127.0.0.1:1", out="run", stage=stages((8, 4)))
    return shutil.copytree(passed, project.path / "run")


@pytest.mark.parametrize(
    "mistake",
    ["--gpu-dataset=missing.jsonl", "--gpu-set=gates.nothing=1", "--gpu-typo", "--gpu-stage=9"],
)
def test_no_report_is_left_and_the_night_does_not_trust_the_folder(project, folder, mistake):
    project.pytest("--gpu-stage=1", mistake).expect(4)
    left = {file.name for file in folder.iterdir()}
    assert left.isdisjoint({"report.json", "report.html", "summary.md"})
    assert left >= {"records.jsonl", "baseline.json"}
    night = project.batchgpu("run", "--rehearsal=run", "--input=in.jsonl", "--output=out.csv")
    night.expect(4, "did not pass", "A later run was started")


@pytest.mark.parametrize(
    ("option", "status"), [("--collect-only", 0), ("--gpu-baseline=run/baseline.json", 4)]
)
def test_a_look_at_the_plan_and_a_baseline_change_nothing(project, folder, option, status):
    assert project.pytest("--gpu-stage=1", option).expect(status).report["verdict"] == "pass"


def test_the_link_to_the_latest_run_goes(project, folder):
    project.configure(url="http://127.0.0.1:1")
    (project.path / ".batchgpu").mkdir()
    (latest := project.path / ".batchgpu" / "latest").symlink_to(folder)
    project.pytest("--gpu-stage=1", "--gpu-typo", f"--gpu-baseline={latest}").expect(4)
    assert latest.exists()
    assert project.pytest("--gpu-stage=1", "--gpu-typo").expect(4).report["verdict"] == "pass"
    assert not latest.exists()
