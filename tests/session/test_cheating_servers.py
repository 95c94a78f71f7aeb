"""Servers whose answers look right, but that did not do the work."""

import pytest

from tests.support import stages

REHEARSAL = {"stage": stages((40, 16), rehearse=True), "job": {"schedules": 0}}


@pytest.mark.parametrize("reads", [300, 2048])
def test_one_that_cuts_padded_prompts(project, serve, reads):
    server = serve(context=None, reads_tokens=reads)
    run = project.gate(url=server.url, context_limit=16384, **REHEARSAL)
    run.expect(1, "cuts long prompts without saying so", f"it counted {reads:,}")
    assert run.failed == {("long_inputs", 1)}


def test_one_that_cuts_the_datasets_own_prompts_fails_at_the_first_stage(project, serve):
    rows = [{"question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(40)]
    rows[7]["question"] += " and so on" * 400
    dataset = project.write("d.jsonl", rows)
    project.gate(url=serve().url, dataset=dataset).expect(0)
    run = project.gate(url=serve(reads_tokens=512).url, dataset=dataset)
    assert ("truncation", 1) in run.expect(1, "counted 512 tokens in id").failed
    assert [record["id"] for record in run.records if record["error"]] == ["7"]


def test_one_that_drops_a_chats_first_turns_however_little_they_hold(project, serve):
    def chat(number):
        turns = ["Hello.", "Hello, Ada.", f"{'And so on. ' * 200}Ada has {number} pens and buys 2"]
        roles = ["user", "assistant", "user"]
        return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]

    dataset = project.write("d.jsonl", [{"prompt": chat(n), "answer": n + 2} for n in range(40)])
    project.gate(url=serve().url, dataset=dataset).expect(0)
    run = project.gate(url=serve(reads_turns=1).url, dataset=dataset)
    assert run.expect(1, "cuts long prompts").failed == {("truncation", 1)}


def test_a_cache_that_looks_at_the_whole_request_is_defeated(project, serve):
    server = serve(replays_by=["messages", "user"], like_vllm=False, delay=0.2)
    run = project.gate(url=server.url).expect(0)
    assert min(record["latency_s"] for record in run.records) >= 0.2


def test_a_cache_that_cannot_be_defeated_leaves_no_evidence(project, serve):
    server = serve(replays_by=["messages"], like_vllm=False, delay=0.3)
    run = project.gate(url=server.url).expect(1, "A cache is answering")
    assert ("origin", 2) in run.failed
    assert run.report["largest_batch_size"] == 4


@pytest.mark.parametrize(("cache", "failed"), [(None, set()), (["messages"], {("origin", 2)})])
def test_paced_requests_that_meet_no_queue_are_not_taken_for_replays(project, serve, cache, failed):
    server = serve(slots=1, delay=0.1, like_vllm=False, replays_by=cache)
    plan = [{"records": 20, "batch_size": 10}, {"records": 20, "batch_size": 16, "arrival_rate": 5}]
    assert project.gate("-k", "origin", url=server.url, stage=plan).failed == failed


def test_a_server_that_refuses_the_field_for_that_still_passes(project, serve):
    project.gate(url=serve(refuses=["user"], like_vllm=False).url).expect(0)


def test_one_that_cuts_off_more_answers_in_a_larger_batch_but_stays_in_the_limit(project, serve):
    server = serve(cut_above=40, cut_share=0.08)
    plan = stages((300, 32), (300, 100))
    run = project.gate(url=server.url, stage=plan, gates={"max_truncated": "20%"})
    assert run.expect(1, "whole answers fell from 100.0% to").failed == {("truncation", 2)}


def test_one_whose_replies_start_to_name_another_model(project, serve):
    run = project.gate(url=serve(renamed_after=70).url)
    run.expect(1, "name fallback-model, and the first named fake-model")
    assert run.failed == {("origin", 2)}
