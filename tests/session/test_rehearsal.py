"""Long inputs, the remainder, the soak and the window, end to end."""

import pytest

from tests.night.batches import batch
from tests.support import stages

ONE_CRASH = {"job": {"schedule": "kill@after:5"}}
REHEARSAL = {"stage": stages((100, 80), rehearse=True), **ONE_CRASH}


def test_padded_prompts_come_near_the_context_limit_with_their_answers_unchanged(project, serve):
    run = project.gate(url=serve(context=4096).url, max_tokens=96, **REHEARSAL).expect(0)
    step = [record for record in run.records if record["step"] == "long_inputs"]
    padded = [record for record in step if record["padded"]]
    assert (len(step), len(padded)) == (80, 16)
    assert "remainder" not in {record["step"] for record in run.records}
    assert "the main step ending on a batch of 20" in run.gate("remainder")["message"]
    assert all(3400 < record["prompt_tokens"] <= 4000 and record["correct"] for record in padded)


def test_without_a_context_limit_only_real_records_run_and_it_says_so(project, serve):
    run = project.gate(url=serve(context=None).url, **REHEARSAL).expect(0, "Set context_limit")
    assert "the context limit is unknown" in run.gate("long_inputs")["message"]


@pytest.mark.parametrize(
    ("script", "gates", "why"),
    [
        ({"refuse_beyond_chars": 3000}, {}, "16 of 80 requests failed"),
        ({"wrong_beyond_chars": 3000, "and_above": 8}, {}, "padded prompts ran in a full batch"),
        ({"per_char": 0.0001}, {"max_long_p99": "0.5s"}, "above gates.max_long_p99"),
    ],
    ids=["skipped for being hard", "wrong", "slow"],
)
def test_an_engine_that_fails_only_on_long_inputs(project, serve, script, gates, why):
    run = project.gate(url=serve(**script).url, gates=gates, **REHEARSAL).expect(1, why)
    assert run.failed == {("long_inputs", 1)}


def test_a_model_that_padding_confuses_on_a_quiet_engine_too_is_not_blamed(project, serve):
    server = serve(wrong_beyond_chars=3000, per_char=0.00015)
    gates = {"min_accuracy": 0.95, "max_p99": "0.8s"}
    run = project.gate(url=server.url, gates=gates, **REHEARSAL).expect(0)
    assert max(record["latency_s"] for record in run.records) > 0.8
    assert any("copes with long prompts" in claim for claim in run.report["unproven"])


def test_a_small_time_budget_pads_fewer_prompts_and_then_pads_less(project, serve):
    url = serve(context=32768, prefill_per_s=40_000).url

    def padded(budget):
        run = project.gate(url=url, long_inputs={"time_budget": budget}, **REHEARSAL).expect(0)
        in_the_batch = [r for r in run.records if r["padded"] and r["step"] == "long_inputs"]
        return run, [record["prompt_tokens"] for record in in_the_batch]

    _, tokens = padded("6s")
    assert 1 <= len(tokens) <= 5  # The server needs 1.5 s for each, and a busy one no less.
    assert min(tokens) > 28_000
    run, [tokens] = padded("0.4s")
    assert tokens < 16_000
    assert "long_control" not in {record["step"] for record in run.records}
    assert any("long prompts: 1 ran" in claim for claim in run.report["unproven"])
    assert any("Raise long_inputs.time_budget" in claim for claim in run.report["unproven"])


def test_more_time_is_not_advised_when_the_batch_has_no_room_for_more(project, serve):
    run = project.gate(url=serve().url, stage=stages((8, 2), (8, 4), rehearse=True), **ONE_CRASH)
    run.expect(0, "2 ran. A larger batch has room for more.")


def test_a_few_padded_prompts_need_no_control_to_show_that_none_is_answered(project, serve):
    url = serve(junk_beyond_chars=3000).url
    run = project.gate(url=url, stage=stages((20, 8), rehearse=True), **ONE_CRASH)
    run.expect(1, "Every answer to a padded prompt was cut off or unreadable, in a full batch")
    assert "long_control" not in {record["step"] for record in run.records}


def test_padding_aims_at_the_real_inputs_longest_prompt(project, serve):
    requests = batch(50)
    requests[20]["body"]["messages"][0]["content"] += " Well?" * 1000
    window = {"duration": "1h", "input": project.write("tonight.jsonl", requests)}
    run = project.gate(
        "-k", "long_inputs", url=serve(context=32768).url, window=window, **REHEARSAL
    )
    assert "the longest in window.input" in run.gate("long_inputs")["message"]
    assert 1500 < max(record["prompt_tokens"] for record in run.records) < 1600


def test_the_remainder_puts_the_longest_last_and_can_limit_the_drain(project, serve):
    run = project.gate(url=serve().url, gates={"max_drain": "10ms"}, **REHEARSAL).expect(
        1, "Draining is"
    )
    assert run.failed == {("remainder", 1)}
    step = sorted(
        (r for r in run.records if r["step"] == "remainder"), key=lambda r: r["started_s"]
    )
    assert len(step) % 80
    assert min(r["output_tokens"] for r in step[-27:]) >= max(
        r["output_tokens"] for r in step[:-27]
    )


def test_a_soak_shows_an_engine_that_slows_down(project, serve):
    server = serve(delay=0.02, slowdown=0.0005)
    stage = [{"records": 10, "batch_size": 5, "soak": "3s"}]
    run = project.gate(url=server.url, stage=stage, gates={"max_drift": "10%"}).expect(
        1, "slowdown during the soak"
    )
    assert run.failed == {("resources", 1)}
    assert server.stats["cache_hits"] == 1  # The trial of token scores repeats the warm-up.


def test_a_window_is_forecast_from_the_real_input_and_answers_what_if(project, serve):
    requests = batch(3000)
    for request in requests:
        request["body"]["messages"][0]["content"] += " Well?" * 200
    project.write("tonight.jsonl", requests)
    window = {"start": "22:00", "end": "23:00", "timezone": "UTC", "input": "tonight.jsonl"}
    settings = {"url": serve(delay=0.02, per_char=0.0001).url, "window": window, **ONE_CRASH}
    stage = {"records": 20, "batch_size": 10, "rehearse": True}
    unsoaked = project.gate("--gpu-set=window.soak_budget=0", stage=[stage], **settings)
    unsoaked.expect(1, "lengths lie outside those measured", "soak")

    run = project.gate(stage=[stage], **settings).expect(0, "Most records that fit")
    assert run.report["window"]["records"] == 3000
    assert (
        run.report["window"]["forecast_s"]["p95"]
        >= run.report["window"]["forecast_s"]["p50"]
        > 3000 * 0.14 / 10
    )
    assert not any("[window]" in claim for claim in run.report["unproven"])
    project.batchgpu("report", "run", "--set=window.records=1000000").expect(1, "send at most")
