"""A pass is earned: whole runs that gather more, end undecided, or state their bounds."""

from xml.etree import ElementTree

import pytest

from tests.night.batches import sums
from tests.support import stages

NO_TIMING = {"max_throughput_drop": 1, "max_latency_rise": 1000}


def steps_of(run):
    return {(step["stage"], step["step"]): step for step in run.report["steps"]}


def tickets(project, count=200):
    return project.write("d.jsonl", [{"question": f"Ticket {n}"} for n in range(count)])


def test_a_healthy_run_gathers_nothing_and_states_its_bounds(project, serve):
    run = project.gate(url=serve(delay=0.2).url, stage=stages((500, 25), (500, 50))).expect(0)
    assert run.report["steps"] == []
    assert run.report["bounds"] == pytest.approx(
        {"accuracy_drop": 0.009, "bad_records": 0.009}, 0.1
    )
    assert run.output.splitlines()[-1].endswith(
        "accuracy fell by at most 0.9 points, and the load swapped, corrupted or looped at most"
        " 0.9% of records."
    )
    assert "so there are" not in run.output + (run.folder / "summary.md").read_text()
    assert "so there are" in (run.folder / "report.html").read_text()


def test_one_stage_bounds_nothing(project, serve):
    run = project.gate(url=serve().url, stage=stages((20, 4))).expect(0, "Nothing bounds a drop")
    assert run.report["bounds"] == {"accuracy_drop": None, "bad_records": None}


def test_harm_in_sight_is_settled_with_more_records_and_the_timed_steps_stay(project, serve):
    url = serve(wrong_above=[4, 0.19], delay=0.1).url
    plan = [*stages((60, 4), (60, 16)), {"records": 600, "batch_size": 16}]
    run = project.gate("--gpu-stage=2", url=url, stage=plan, start_timeout=60)
    assert run.expect(1).failed == {("accuracy_drop", 2)}
    assert run.gate("accuracy_drop", 2)["samples"] > 60
    assert steps_of(run).keys() == {(2, "more"), (2, "more_control")}
    assert [stage["records"] for stage in run.report["stages"]] == [60, 60]
    again = project.batchgpu("report", "run").expect(1)
    assert again.failed == {("accuracy_drop", 2)}


def test_a_margin_that_was_set_gets_the_controls_that_it_needs(project, serve):
    settings = {"stage": stages((40, 8), (120, 32)), "gates": {"max_accuracy_drop": "6%"}}
    run = project.gate(url=serve().url, **settings).expect(0)
    assert run.report["bounds"]["accuracy_drop"] <= 0.06
    assert steps_of(run)[2, "more_control"]["batch_size"] == 8


def test_an_undecided_run_fails_in_junit_and_is_no_rehearsal(project, serve):
    url = serve().url
    run = project.gate("--junitxml=junit.xml", url=url, gates={"max_accuracy_drop": "1%"})
    run.expect(1, "batchgpu: INCONCLUSIVE. Stage 2 is undecided", "records would settle it")
    assert (run.report["verdict"], run.report["largest_batch_size"]) == ("inconclusive", 4)
    [failure] = ElementTree.parse(project.path / "junit.xml").iter("failure")
    assert "INCONCLUSIVE" in failure.text
    project.write("rows.jsonl", sums(3))
    files = ["--input=rows.jsonl", "--output=out.csv", f"--url={url}"]
    project.batchgpu("run", "--rehearsal=run", *files).expect(4, "its verdict is inconclusive")


def test_four_percent_do_not_pass_a_floor_of_ten(project, serve):
    url = serve(wrong_share=0.96).url
    assert project.gate("--gpu-stage=1", url=url, stage=None).expect(1).failed == {("accuracy", 1)}


def test_loops_in_answers_that_have_no_control(project, serve):
    plan = [*stages((20, 4)), {"records": 100, "batch_size": 16}]
    run = project.gate(url=serve(loops_above=8).url, stage=plan)
    assert ("answers", 2) in run.expect(1, "has a loop").failed


@pytest.mark.parametrize(
    ("text", "why"), [("!" * 200, "loop"), ("I'm sorry, I can't help with that.", "a refusal")]
)
def test_an_engine_that_is_equally_wrong_everywhere_fails_all_three(project, serve, text, why):
    url = serve(answer=text).url
    data = tickets(project, 40)
    assert project.gate(url=url, dataset=data).expect(1, why).failed == {("answers", 1)}
    for _start in range(2):
        project.batchgpu("run", f"--input={data}", "--output=o.csv", f"--url={url}").expect(1, why)
    project.batchgpu("status", "o.csv").expect(0, why)
    audit = project.batchgpu("audit", f"--input={data}", "--output=o.csv")
    audit.expect(1, "40 failed" if why == "loop" else why, "Not clean")  # A loop fails its row.


@pytest.mark.parametrize(
    ("script", "scorer", "setting"),
    [
        ({"cut_above": 1}, "exact", "max_truncated"),
        ({"answer": "Hm."}, "numeric", "max_unreadable"),
    ],
)
def test_the_limits_on_answers_hold_at_night_and_in_an_audit(
    project, serve, script, scorer, setting
):
    project.write("rows.jsonl", sums(30))
    files = ["--input=rows.jsonl", "--output=out.csv", f"--set=scorer={scorer}"]
    for command in (["run", f"--url={serve(**script).url}"], ["audit"]):
        project.batchgpu(*command, *files).expect(1, f"above gates.{setting} = 10.0%")
        project.batchgpu(*command, *files, f"--set=gates.{setting}=1").expect(0)


@pytest.mark.parametrize(
    ("added", "status"),
    [
        ({"output": {"summary": "!" * 200}}, 1),
        ({"outputs": ["!" * 200]}, 1),
        ({"category": "billing", "checkpoint": "/models/2027-01-04/step-120000/merged-weights"}, 0),
    ],
)
def test_an_audit_looks_inside_objects_and_lists(project, added, status):
    project.write("in.jsonl", [{"id": n, "question": f"Ticket {n}"} for n in range(20)])
    project.write("out.jsonl", [{"id": n, **added} for n in range(20)])
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl").expect(status)


def test_labels_that_change_under_load_fail_and_are_tabled(project, serve):
    url = serve(classifies=True, relabels_above=16).url
    run = project.gate(url=url, dataset=tickets(project), stage=stages((200, 8), (200, 32)))
    assert run.expect(1, "kept the labels").failed == {("fidelity", 2)}
    assert "| category: billing | category: shipping |" in (run.folder / "summary.md").read_text()


@pytest.mark.parametrize("baseline", ["old", "old/baseline.json"])
def test_labels_are_compared_with_every_record_of_the_baseline(project, serve, baseline):
    settings = {"dataset": tickets(project), "stage": stages((20, 4), (200, 32))}
    project.gate(url=serve(classifies=True).url, out="old", **settings).expect(0)
    url = serve(classifies=True, relabels_above=16).url
    gates = NO_TIMING | {"min_agreement": 0.99}
    run = project.gate(url=url, baseline=baseline, gates=gates, **settings)
    run.expect(1, "of 200 answers kept the labels since the baseline, and gates.min_agreement")
    project.batchgpu("compare", baseline, "run/baseline.json").expect(1, "category: shipping")


@pytest.mark.parametrize(("slots", "claimed"), [(8, range(6, 17)), (1000, [64])])
def test_a_batch_size_is_claimed_only_as_far_as_it_was_shown(project, serve, slots, claimed):
    url = serve(like_vllm=False, slots=slots, delay=0.3).url
    run = project.gate(url=url, stage=stages((64, 64))).expect(0)
    assert run.report["largest_batch_size"] in claimed
