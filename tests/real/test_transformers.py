"""A real small model, on the CPU."""

import sys

import pytest

from tests.support import MODEL, stages

pytestmark = pytest.mark.model

ENGINE_TEST = """
def test_generate(warm_engine):
    question = "What is the capital of France?"
    plain, overlong, stopped, cut, unsupported = warm_engine.generate(
        [
            question,
            "and so on " * 500,
            {"prompt": "1, 2, 3, 4,", "stop": ["7"]},
            {"prompt": "1, 2, 3, 4,", "max_tokens": 2},
            {"prompt": "Hello", "logit_bias": {"1": 5}},
        ]
    )
    assert len(warm_engine.info.revision) == 40
    assert "Paris" in plain.text
    assert 0 < plain.ttft_s < plain.latency_s
    assert "the context holds 256" in overlong.error
    assert (stopped.text.strip(), stopped.finish_reason) == ("5, 6,", "stop")
    assert (cut.output_tokens, cut.finish_reason) == (2, "length")
    assert cut.latency_s < plain.latency_s
    assert "logit_bias" in unsupported.error
    assert warm_engine.generate([question])[0].text == plain.text
"""


@pytest.mark.slow
def test_with_nothing_configured_the_demo_runs_and_says_so(project, nvml):
    nvml.absent()
    run = project.pytest("--gpu-stage=3", "--gpu-out=run").expect(0)
    lines = run.output.splitlines()
    assert "DEMO" in lines[0]
    assert "DEMO" in lines[-1]
    assert run.report["verdict"] == "demo"
    assert run.gate("batch_size", 3)["verdict"] == run.gate("resume", 3)["verdict"] == "pass"
    assert run.report["largest_batch_size"] == 12
    assert "By token scores" in run.gate("fidelity", 3)["message"]
    project.batchgpu("compare", "run", "run").expect(4, "is the demo")


@pytest.mark.parametrize(
    "sampling",
    [{}, pytest.param({"temperature": 0.3, "repetition_penalty": 1.05}, marks=pytest.mark.slow)],
    ids=str,
)
def test_two_stages_are_judged_by_token_scores(project, sampling):
    settings = {"engine": "transformers", "model": MODEL, "max_tokens": 24, "sampling": sampling}
    run = project.gate(
        *["-k", "fidelity"] * bool(sampling), stage=stages((4, 2), (4, 4)), **settings
    ).expect(0)
    assert "By token scores, 0 of 4" in run.gate("fidelity", 2)["message"]


@pytest.mark.slow
def test_each_record_of_a_batch_has_its_own_result(project):
    arguments = {"max_model_len": 256, "device": "cpu"}
    project.configure(engine="transformers", model=MODEL, max_tokens=20, engine_args=arguments)
    project.write("test_engine.py", ENGINE_TEST)
    project.pytest().expect(0, "1 passed")


@pytest.mark.slow
def test_a_model_that_is_not_there_fails_with_the_cause(project):
    (project.path / "empty").mkdir()
    project.gate(engine="transformers", model="empty").expect(1, "did not start", "Error")


@pytest.mark.slow
def test_the_openai_engine_drives_transformers_serve(project):
    """A second real server: it has no gauges, and ends its streams without [DONE]."""
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL, "--device=cpu"]
    command = [*serve, "--dtype=float32", "--host=127.0.0.1", "--port={port}"]
    run = project.gate(engine_command=command, model=MODEL, max_tokens=32, stage=stages((6, 2)))
    assert run.expect(0, "unverified").report["stages"][0]["output_tokens_per_s"] > 0
