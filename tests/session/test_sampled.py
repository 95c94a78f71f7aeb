"""Token scores for answers that are sampled, penalised or constrained, end to end."""

import contextlib
import json
import sys

import pytest

from tests.support import FAKES, FakeServer, slow_except, stages

SAMPLED = {"temperature": 0.7, "top_p": 0.9}
REQUESTS = {
    "sampled": (SAMPLED, {}),
    "the model's own penalty": ({}, {"repetition_penalty": 1.1}),
    "a grammar": ({"temperature": 1, "structured_outputs": {"regex": ".+"}}, {}),
}
each_request = pytest.mark.parametrize(("sampling", "defaults"), REQUESTS.values(), ids=REQUESTS)


@pytest.fixture
def gate(project):
    with contextlib.ExitStack() as servers:

        def gate(script, question="Tale {}", **settings):
            command = [sys.executable, FAKES / "sampling_server.py", json.dumps(script)]
            gate.server = servers.enter_context(FakeServer(command))
            rows = [{"question": question.format(n)} for n in range(300)]
            usual = {"dataset": project.write("d.jsonl", rows), "stage": stages((60, 4), (150, 32))}
            return project.gate(url=gate.server.url, **usual | settings)

        yield gate


@each_request
def test_a_healthy_engine_is_scored_and_passes(gate, sampling, defaults):
    message = (
        gate({"defaults": defaults}, sampling=sampling).expect(0).gate("fidelity", 2)["message"]
    )
    assert "0 of 150 answers have a token that is over 1 nats off" in message


@each_request
@pytest.mark.parametrize("fault", ["misreads", "slips"])
def test_a_corrupt_context_or_token_is_caught(gate, sampling, defaults, fault):
    run = gate({"defaults": defaults, fault: 0.15}, sampling=sampling)
    assert run.expect(1, "These answers are corrupt", "[[").failed == {("fidelity", 2)}


@pytest.mark.parametrize(
    ("asked", "used", "blamed"),
    [
        (SAMPLED, {"temperature": 1.2}, "temperature, and samples at a higher one"),
        (SAMPLED, {"temperature": 0}, "temperature, and samples at a lower one"),
        ({"temperature": 1, "top_p": 0.7}, {"top_p": 1}, "top_p"),
        ({"temperature": 0}, {"temperature": 1}, "temperature"),
    ],
)
def test_a_server_that_ignores_a_setting_is_told_which(gate, asked, used, blamed):
    run = gate({"overrides": used}, sampling=asked, stage=stages((300, 8)))
    message = run.expect(1).gate("fidelity")["message"]
    assert f"The server ignores {'' if blamed == 'top_p' else 'the '}{blamed}" in message
    assert message.count("The server ignores") == 1


@pytest.mark.parametrize("spikes", slow_except(0.33, of=[0.02, 0.33]))
def test_a_mixture_of_experts_passes_and_is_still_checked(gate, spikes):
    gate({"spikes": spikes}, sampling=SAMPLED).expect(0, "A mixture of experts does that")
    # With fewer controls, the spikes' own count may end the stage before this one is proof.
    plan = stages((200, 4), (200, 32))
    faulty = gate({"spikes": spikes, "misreads": 0.15}, sampling=SAMPLED, stage=plan)
    faulty.expect(1, "are off throughout")


def test_sampled_answers_show_other_weights_against_a_baseline(gate):
    settings = {"sampling": SAMPLED, "stage": stages((60, 4))}
    gate({}, out="old", **settings).expect(0)
    settings |= {"baseline": "old", "gates": {"max_throughput_drop": 1, "max_latency_rise": 99}}
    gate({}, **settings).expect(0)
    gate({"blur": 0.3}, **settings).expect(1, "The model has changed")


def test_greedy_answers_stop_asking_for_logprobs_once_they_show_no_penalty(gate):
    gate({}).expect(0)
    assert gate.server.stats["with logprobs"] == 1 + 60


def test_a_large_step_asks_only_as_many_as_the_bound_needs(gate):
    gate({}, sampling=SAMPLED, stage=stages((300, 8)), gates={"max_bad_records": 0.05}).expect(0)
    assert 70 < gate.server.stats["with logprobs"] < 130


@pytest.mark.parametrize(("version", "is_safe"), [("0.11.0", False), ("0.35.1", True)])
def test_long_prompts_are_scored_only_where_that_is_safe(gate, version, is_safe):
    script = {"version": version} | ({} if is_safe else {"dies_beyond": 1200})
    question = " ".join(map(str, range(1500))) + " {}"
    run = gate(script, question, sampling=SAMPLED, stage=stages((8, 2), (8, 8))).expect(0)
    assert ("8 in the main step (8 records at batch 8) were not scored" in run.output) != is_safe
    assert ("By token scores" in run.gate("fidelity", 2)["message"]) == is_safe
