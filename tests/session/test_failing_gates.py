"""Each gate of the ramp fails for its own fault, and the others stay quiet."""

import pytest

from tests.support import stages

CASES = {
    "errors": ({"fail_every": 7}, {}, {"errors", "latency"}, 1, "HTTP 500: scripted fault"),
    "queue": ({"slots": 8}, {}, {"batch_size"}, 2, "ran at most 8 of 16"),
    "default floor": (
        {"wrong_share": 1},
        {"stage": stages((60, 8))},
        {"accuracy"},
        1,
        "default floor",
    ),
    "floor": (
        {"wrong_share": 0.5},
        {"gates": {"min_accuracy": 0.9}},
        {"accuracy"},
        1,
        "95% interval",
    ),
    "drop": (
        {"wrong_beyond_chars": 1, "and_above": 8},
        {"gates": {"min_accuracy": 0}},
        {"accuracy_drop"},
        2,
        "became wrong",
    ),
    "mixed up": (
        {"mix_above": 8},
        {"gates": {"min_accuracy": 0}, "stage": stages((120, 8), (120, 24))},
        {"accuracy_drop", "fidelity"},
        2,
        "another record's prompt",
    ),
    "cut off": ({"cut_above": 8}, {}, {"truncation"}, 2, "Raise max_tokens"),
    "less work": ({"terse_above": 8}, {}, {"truncation"}, 2, "Mean output length"),
    "gross tail": ({"slow_every": 15}, {}, {"latency"}, 1, "over 10 times the median"),
    "p50": ({}, {"gates": {"max_p50": "10ms"}}, {"latency"}, 1, "above gates.max_p50"),
    "first token": ({}, {"gates": {"max_ttft_p95": "10ms"}}, {"latency"}, 1, "first token"),
    "throughput": ({}, {"gates": {"min_correct_per_s": 1e5}}, {"latency"}, 2, "min_correct_per_s"),
    "identical": (
        {"terse_above": 8},
        {"gates": {"min_identical": 1, "max_length_change": 1}},
        {"accuracy_drop"},
        2,
        "identical texts",
    ),
}


@pytest.mark.parametrize(("script", "settings", "gates", "stage", "why"), CASES.values(), ids=CASES)
def test_fault(project, serve, script, settings, gates, stage, why):
    run = project.gate(url=serve(**script).url, **settings).expect(1, why, "batchgpu: FAIL")
    assert run.failed == {(name, stage) for name in gates}
    assert run.report["verdict"] == "fail"


def test_errors_within_the_limit_pass_but_count_as_wrong(project, serve):
    run = project.gate(url=serve(fail_every=10).url, gates={"max_error_rate": "20%"}).expect(0)
    stage = run.report["stages"][1]
    assert (stage["errors"], stage["correct"], stage["latency_s"]["p99"]) == (4, 36, None)


@pytest.mark.parametrize(
    "script", [{"answer": " "}, {"fail_every": 1}], ids=["no text", "all fail"]
)
def test_an_engine_that_answers_nothing_gets_no_credit(project, serve, script):
    limits = {"max_error_rate": 1, "min_accuracy": 0}
    run = project.gate(url=serve(**script).url, gates=limits).expect(1)
    stage = run.report["stages"][0]
    assert ("errors", 1) in run.failed
    assert (stage["errors"], stage["records_per_s"], stage["output_tokens_per_s"]) == (20, 0, None)
    assert stage["latency_s"] == {"p50": None, "p95": None, "p99": None}


def test_an_overlong_prompt_fails_alone(project, serve):
    rows = [
        {"id": n, "question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(8)
    ]
    rows[3]["question"] += " and so on" * 1000
    project.write("d.jsonl", rows)
    run = project.gate(url=serve().url, dataset="d.jsonl", stage=stages((8, 4))).expect(1, "(id 3)")
    assert [record["id"] for record in run.records if not record["correct"]] == ["3"]


def test_a_failing_bridge_names_itself(project, serve):
    run = project.gate(url=serve(mix_above=8).url).expect(1)
    assert "In the bridge step (20 records at batch 16)" in run.gate("accuracy_drop", 2)["message"]
