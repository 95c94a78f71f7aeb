"""The fidelity gate and its probe, end to end, on questions without gold answers."""

import json
import shutil

import pytest

from tests.support import server_command, stages

PLAN = stages((40, 4), (120, 32))


@pytest.fixture
def gate(project):
    rows = [{"question": f"Ada has {7 * n} pens and buys {n}"} for n in range(120)]
    settings = {"dataset": project.write("d.jsonl", rows), "stage": PLAN}
    return lambda *arguments, **changes: project.gate(*arguments, **settings | changes)


def test_one_wrong_letter_is_seen_by_token_scores_and_not_by_text(gate, project, serve):
    url = serve(scores=True, slips=[8, 0.2]).url
    # With fewer controls, proof would depend on how many more there is time to gather.
    run = gate(url=url, stage=stages((120, 4), (120, 32)))
    run.expect(1, "These answers are corrupt", "Ada[[~]]has", 'in place of " "')
    assert run.failed == {("fidelity", 2)}
    assert "Ada~has" in (run.folder / "report.html").read_text().partition("Most changed texts")[2]
    project.batchgpu("report", "run").expect(1, "FAIL fidelity")
    project.batchgpu("report", "run", "--set=gates.max_margin=10").expect(0)

    run = gate(url=url, fidelity={"time_share": 0}).expect(0, "only by their text")
    assert "accuracy" not in run.output.partition("= batchgpu =")[2].lower()


def test_a_healthy_engine_passes_and_only_its_changed_answers_are_scored(gate, serve):
    run = gate(url=serve(scores=True).url).expect(0, "swapped, corrupted or looped at most")
    steps = [
        s
        for stage in json.loads((run.folder / "run.json").read_text())["stages"]
        for s in stage["steps"]
    ]
    assert [(len(s["scores"]), s["unchanged"]) for s in steps] == [(40, 0), (0, 40), (80, 40)]
    assert "By token scores, 0 of 120" in run.gate("fidelity", 2)["message"]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.7}, {"structured_outputs": {"regex": ".+"}}]
)
def test_tokens_that_need_not_be_the_likeliest_raise_no_alarm(gate, serve, sampling):
    run = gate(url=serve(scores=True, slips=[8, 0.5]).url, sampling=sampling)
    run.expect(0, "only by their text, because the requests sample")


def test_long_inputs_and_the_soak_are_scored_too(gate, serve):
    plan = [
        {"records": 40, "batch_size": 4},
        {"records": 64, "batch_size": 32, "rehearse": True, "soak": "0.2s"},
    ]
    url = serve(scores=True, slips=[4, 1], delay=0.2).url
    run = gate("-k", "not resume", url=url, stage=plan).expect(1)
    assert "refused to score" not in run.output
    message = run.gate("fidelity", 2)["message"]
    for step in ("soak", "long_inputs", "remainder"):
        assert f"In the {step} step" in message


def test_ruined_texts_fail_on_a_server_that_cannot_score(gate, serve):
    run = gate(url=serve(junk_above=8, like_vllm=False).url, gates={"max_length_change": 1})
    assert run.expect(1, "is a loop", '"the the the", and was "Ada has').failed == {("fidelity", 2)}


def test_answers_that_the_engine_would_not_score_do_not_count_as_sound(gate, serve):
    run = gate(url=serve(scores="until loaded", slips=[8, 0.2]).url)
    run.expect(0, "the engine refused to score", "only by their text")
    assert "By token scores" not in run.gate("fidelity", 2)["message"]


def test_a_limit_on_margins_fails_without_token_scores(gate, serve):
    gate(url=serve().url, gates={"max_margin": 2}).expect(1, "max_margin cannot be checked")


@pytest.mark.parametrize(
    ("stage", "delay"),
    [({"reference_batch_size": 2}, 0), ({"batch_size": 1}, 0.35)],
    ids=["its answers equal their reference", "scoring outlasts its time"],
)
def test_a_probe_is_whole(gate, serve, stage, delay):
    run = gate(url=serve(scores=True, scoring_delay=delay).url, stage=[PLAN[0] | stage]).expect(0)
    probe = json.loads((run.folder / "baseline.probe.json").read_text())
    assert sum("token_ids" in answer for answer in probe["answers"]) == 32


def test_a_baseline_holds_no_text_of_a_records_own_request(gate, project, serve):
    body = {"messages": [{"role": "user", "content": "Ada has 1 and buys 2"}], "user": "Ada Byron"}
    rows = [{"custom_id": str(n), "body": body | {"seed": 7}} for n in range(40)]
    run = gate(url=serve().url, stage=PLAN[:1], dataset=project.write("batch.jsonl", rows))
    assert "Ada" not in (run.expect(0).folder / "baseline.json").read_text()
    assert run.report["fingerprint"]["sampling"]["seed"] == 7


def test_an_engine_that_dies_of_scoring_says_how_to_turn_that_off(gate):
    gate(engine_command=server_command(scores="and dies")).expect(1, "fidelity.time_share = 0")


def test_a_changed_model_fails_against_the_probe_beside_a_committed_baseline(gate, project, serve):
    quiet = {"stage": PLAN[:1], "gates": {"max_throughput_drop": 1, "max_latency_rise": 99}}
    old = gate(url=serve(scores=True, template="Be brief.").url, out="old", stage=PLAN[:1]).expect(
        0
    )
    shutil.copy(old.folder / "baseline.json", project.path / "v1.json")
    assert "Ada" not in (project.path / "v1.json").read_text()
    changed = serve(scores=True, doubts="e", template="Be kind.").url
    gate(url=changed, baseline="v1.json", **quiet).expect(0, "has no probe")

    shutil.copy(old.folder / "baseline.probe.json", project.path / "v1.probe.json")
    same = gate(url=serve(scores=True).url, baseline="v1.json", **quiet).expect(0)
    assert "mean margin is 0 nats" in same.gate("fidelity")["message"]
    run = gate(url=changed, baseline="v1.json", prompt={"system": "Count."}, **quiet)
    run.expect(1, "The model has changed", "set gates.max_divergence", "prompt: {+Count.+}")
    run.expect(1, "chat_template: Be [-brief.-]{+kind.+}")
    assert run.failed == {("fidelity", 1)}
    project.batchgpu("report", "run", "--set=gates.max_divergence=0.1").expect(0)

    another = serve(scores=True, doubts="e", models=["another"]).url
    gate(url=another, baseline="v1.json", **quiet).expect(0, "only texts were compared")
    shutil.copy(project.path / "run" / "baseline.probe.json", project.path / "v1.probe.json")
    gate(url=another, baseline="v1.json", **quiet).expect(4, "is from another run")


def test_the_saved_chat_template_has_the_values_that_requests_give_it(gate, serve):
    sampling = {"chat_template_kwargs": {"date": "1 May"}}
    run = gate(url=serve(template="Today is {date}.").url, sampling=sampling, stage=PLAN[:1])
    assert "Today is 1 May." in (run.expect(0).folder / "baseline.probe.json").read_text()


def test_compare_without_gold_judges_the_texts_and_calls_nothing_accuracy(gate, project, serve):
    gate(url=serve().url, stage=PLAN[:1], out="old").expect(0)
    gate(url=serve(junk_above=0).url, stage=PLAN[:1], out="new").expect(0)
    for files in (["old", "new"], ["old/baseline.json", "new/baseline.json"]):
        output = project.batchgpu("compare", *files).expect(1, "40 became spoiled").output
        assert output.startswith("run ")
        assert "accuracy" not in output.lower()
        assert len(output.splitlines()) < 16
    same = project.batchgpu("compare", "old", "old").expect(0)
    assert "0 of 40 answers changed" in same.output
