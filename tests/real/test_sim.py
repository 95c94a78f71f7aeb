"""Real vLLM over a simulated L4, at real batch sizes. Run with ``tox -e sim``."""

import os
import random
import shlex

import pytest

from tests.support import stages

pytestmark = [pytest.mark.sim, pytest.mark.parametrize("route", ["vllm", "vllm-serve"])]
WORDS = "the order my was late and card charged twice please help with a refund for this item"
MAY_BE_CUT_OFF = {"gates": {"max_truncated": 1}}


@pytest.fixture
def l4(route, project):
    launcher, python = map(os.environ.get, ["BATCHGPU_TEST_SIM_GPU", "BATCHGPU_TEST_VLLM_PYTHON"])
    if not (launcher and python):
        pytest.fail("Set BATCHGPU_TEST_SIM_GPU and BATCHGPU_TEST_VLLM_PYTHON.", pytrace=False)
    del project.env["CUDA_VISIBLE_DEVICES"]
    project.launcher = shlex.split(launcher)
    return {"engine": route, "engine_python": python, "model": "Qwen/Qwen2.5-7B-Instruct"}


def texts(project, count, words):
    """A dataset of different texts, with about one token for each word."""
    chance = random.Random(0)
    rows = [{"text": " ".join(chance.choices(WORDS.split(), k=words))} for _ in range(count)]
    return project.write("texts.jsonl", rows)


def limits_of(run):
    print(run.output)
    return [stage["limited_by"] for stage in run.report["stages"]]


def test_gsm8k_fills_the_batch(project, l4, data):
    dataset = data / "gsm8k" / "test.jsonl"
    run = project.gate(dataset=dataset, stage=stages((1000, 256)), **l4).expect(0)
    assert limits_of(run) == [None]
    assert run.report["largest_batch_size"] == 256
    assert run.report["cache_tokens"] > 50_000


def test_classification_is_limited_by_prefill(project, l4):
    settings = {"dataset": texts(project, 300, 310), "max_tokens": 3, **MAY_BE_CUT_OFF}
    run = project.gate(stage=stages((300, 50)), **settings, **l4).expect(0)
    assert limits_of(run) == ["prefill"]
    assert run.report["largest_batch_size"] < 25
    assert "max_num_batched_tokens" in run.output


def test_documents_are_limited_by_the_cache(project, l4):
    settings = {"dataset": texts(project, 300, 1570), **MAY_BE_CUT_OFF}
    run = project.gate(stage=stages((300, 256)), **settings, **l4).expect(0)
    assert limits_of(run) == ["kv_cache"]
    assert run.report["largest_batch_size"] < 100
    assert "kv_cache_dtype" in run.output


@pytest.mark.parametrize(
    ("words", "settings"),
    [(310, {"max_tokens": 3, "stage": None}), (1570, {"stage": stages((30, 10), (150, 150))})],
    ids=["labels", "documents"],
)
def test_a_healthy_ramp_without_gold_passes_with_a_bound(project, l4, words, settings):
    dataset = texts(project, 500, words)
    run = project.gate(dataset=dataset, **settings, **MAY_BE_CUT_OFF, **l4).expect(0)
    print(run.output)
    assert run.report["bounds"]["bad_records"] < 0.2


def test_a_cap_fails(project, l4, data):
    settings = {"dataset": data / "gsm8k" / "test.jsonl", "engine_args": {"max_num_seqs": 32}}
    run = project.gate(stage=stages((150, 50)), **settings, **l4).expect(1, "at most 32 of 50")
    assert limits_of(run) == ["max_num_seqs"]
    assert run.failed == {("batch_size", 1)}


def test_a_context_that_does_not_fit_is_fitted(project, l4):
    settings = {"dataset": texts(project, 8, 10), "max_tokens": 3, **MAY_BE_CUT_OFF}
    l4["engine_args"] = {"gpu_memory_utilization": 0.75}
    run = project.gate(stage=stages((8, 4)), **settings, **l4)
    if "'update_max_model_len' is not implemented" in run.output:
        pytest.skip("This simulator's worker cannot shorten its context, as vLLM's own can.")
    print(run.expect(0, "32,768 tokens does not fit the GPU").output)


@pytest.mark.parametrize("wrong_tokens", [0, 1 / 3000], ids=["healthy", "faulty"])
def test_one_wrong_token_in_3000_above_64_sequences_fails(project, l4, data, wrong_tokens):
    """The default plan's ramp. Without the rehearsal, there is less time to score in."""
    l4["engine_args"] = {"additional_config": {"wrong_tokens": wrong_tokens, "above": 64}}
    plan = stages((50, 10), (500, 50), (500, 256))
    run = project.gate(dataset=data / "gsm8k" / "test.jsonl", stage=plan, **l4)
    print(run.output, run.gate("fidelity", 3)["message"])
    assert run.failed == ({("fidelity", 3)} if wrong_tokens else set())
    assert "By token scores" in run.gate("fidelity", 3)["message"]
