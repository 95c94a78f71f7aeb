"""What users stored with a release opens in this version. Never regenerate these files."""

import functools
import json
import operator
import shutil

import pyarrow.parquet
import pytest

from tests.night.batches import assert_each_answered_once, is_right, sums
from tests.support import ROOT, read_jsonl, stages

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


def test_a_soak_and_a_skipped_gate_that_format_1_saved_are_judged(project):
    """Its records have no lap and no prompt, and its run.json has no list of skipped gates."""
    shutil.copytree(ROOT / "tests" / "saved" / "format-1" / "soak", project.path / "run")
    run = project.batchgpu("report", "run").expect(0, "PARTIAL", "skipped mine[stage1]")
    [soak] = run.report["steps"]
    assert soak["records"] > 8
    assert soak["accuracy_interval"] == run.report["stages"][0]["accuracy_interval"]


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


def test_a_table_goes_on_from_its_saved_journal_under_its_saved_rehearsal(project, serve):
    saved = ROOT / "tests" / "saved" / "format-1-with-tables"
    shutil.copytree(saved / "table", project.path, dirs_exist_ok=True)
    status = json.loads(project.batchgpu("status", "answers.parquet", "--json").output)
    assert (status["state"], status["done"]) == ("finished", 3)

    project.write("rows.jsonl", sums(5))
    server, files = serve(), ["--input=rows.jsonl", "--output=answers.parquet"]
    project.batchgpu("run", f"--rehearsal={saved / 'run'}", *files, f"--url={server.url}").expect(
        0, "3 kept"
    )
    rows = pyarrow.parquet.read_table(project.path / "answers.parquet").to_pylist()
    assert [is_right(row) for row in rows] == [True] * 5


@pytest.mark.parametrize("is_in_doubt", [False, True])
def test_a_half_done_night_is_converted_and_then_takes_an_edited_input(project, serve, is_in_doubt):
    saved = ROOT / "tests" / "saved" / "0.2.0"
    shutil.copytree(saved / "night", project.path, dirs_exist_ok=True)
    if is_in_doubt:
        flagged = {"id": "1", "after": 3, "fault": "a loop", "suspects": 1}
        project.write("answers.parquet.canaries", [flagged])
    server = serve()
    project.configure(url=server.url)
    job = ["run", "--config=pyproject.toml", "--input=rows.jsonl", "--output=answers.parquet"]
    rows = read_jsonl(project.path / "rows.jsonl")

    before = (project.path / "answers.parquet.journal").read_bytes()
    project.write("rows.jsonl", rows[::-1])
    project.batchgpu(*job).expect(4, "A version before 0.3", "Run the job once as it was")
    assert (project.path / "answers.parquet.journal").read_bytes() == before

    project.write("rows.jsonl", rows)
    project.batchgpu(*job).expect(0, "5 new, 0 changed, 0 gone, 7 kept")
    project.write("rows.jsonl", rows[:0:-1])
    project.batchgpu(*job).expect(0, "0 new, 0 changed, 1 gone, 11 kept")
    assert server.stats["count"] == 5 + 3 * is_in_doubt
    table = pyarrow.parquet.read_table(project.path / "answers.parquet").to_pylist()
    assert [row["id"] for row in table if is_right(row)] == [row["id"] for row in rows[:0:-1]]


def test_a_saved_probe_is_scored_by_a_new_engine(project, serve):
    run = project.gate(
        url=serve(scores=True, doubts="e").url,
        baseline=ROOT / "tests" / "saved" / "format-1-with-tables" / "run" / "baseline.json",
        stage=stages((8, 4)),
        gates={"max_throughput_drop": 1, "max_latency_rise": 1000},
    )
    assert run.expect(1, "The model has changed").failed == {("fidelity", 1)}


@pytest.mark.parametrize(
    ("file", "place", "value"),
    [
        ("run.json", ["through"], 9),
        ("run.json", ["questions"], {}),
        ("run.json", ["plan", 1, "number"], 9),
        ("run.json", ["stages", 0, "steps", 0, "ids"], []),
        ("run.json", ["stages", 0, "steps", 0, "elapsed_s"], 0),
        ("run.json", ["stages", 1, "steps", 0, "batch_size"], 0),
        ("baseline.json", ["stages", 0, "good"], ""),
    ],
    ids=str,
)
def test_figures_that_do_not_fit_together_are_called_damage(project, file, place, value):
    shutil.copytree(ROOT / "tests" / "saved" / "format-1" / "run", project.path / "run")
    document = json.loads((project.path / "run" / file).read_text())
    functools.reduce(operator.getitem, place[:-1], document)[place[-1]] = value
    project.write(f"run/{file}", json.dumps(document))
    project.batchgpu("compare", "run/baseline.json", "run").expect(4, f"{file} is damaged")
