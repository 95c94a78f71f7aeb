"""Models and servers that differ from the plain case, on a first run."""

import pytest

from tests.night.batches import batch
from tests.support import read_jsonl, stages

ONE = stages((60, 8))


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["by the model", "by the template"])
def test_a_thought_that_was_cut_off_has_no_answer(project, serve, opening):
    url = serve(thinks=opening).url
    run = project.gate(url=url, max_tokens=100, stage=ONE)
    run.expect(1, "60 ran out of tokens while thinking", "enable_thinking = false")
    assert {(record["answer"], record["correct"]) for record in run.records} == {(None, False)}
    assert project.gate(url=url, max_tokens=200, stage=ONE).expect(0).report["stages"][0]["correct"]


def test_max_completion_tokens_replaces_max_tokens_in_every_request(project, serve):
    server = serve(refuses=["max_tokens"])
    project.gate(url=server.url).expect(1, "set sampling.max_completion_tokens")
    sent = server.stats["count"]
    settings = {"stage": stages((20, 8), rehearse=True), "job": {"schedule": "kill@after:5"}}
    project.gate(url=server.url, sampling={"max_completion_tokens": 99}, **settings).expect(0)
    limits = {request["max_completion_tokens"] for request in server.stats["requests"][sent:]}
    assert max(limits) == 99


@pytest.mark.parametrize("ending", ["", "/chat/completions"])
def test_an_azure_deployment_by_its_url(project, serve, ending):
    base = "/openai/deployments/nightly"
    server = serve(base=base, key="azure-key-1234", key_header="api-key", like_vllm=False)
    url = f"{server.origin}{base}{ending}?api-version=2024-10-21"
    env = {"BATCHGPU_API_KEY": "azure-key-1234"}
    assert project.gate(url=url, env=env).expect(0).report["fingerprint"]["model"] == "nightly"

    project.write("in.jsonl", [request | {"url": "/chat/completions"} for request in batch(5)])
    project.batchgpu(
        "run", "--config=pyproject.toml", "--input=in.jsonl", "--output=out.jsonl", env=env
    ).expect(0)
    assert len(read_jsonl(project.path / "out.jsonl")) == 5


@pytest.mark.parametrize("base", ["/api/paas/v4", "/v1beta/openai"])
def test_a_base_url_with_a_version_of_its_own(project, serve, base):
    project.write("in.jsonl", batch(2))
    files = ["--input=in.jsonl", "--output=out.jsonl", "--model=m", "--patience=2s"]
    project.batchgpu("run", *files, f"--url={serve(base=base).origin}{base}").expect(0)


def test_a_proxy_that_is_not_used_is_named(project):
    env = {"HTTPS_PROXY": "http://127.0.0.1:2", "NO_PROXY": "", "no_proxy": ""}
    project.gate(url="https://127.0.0.1:1", env=env).expect(1, "HTTPS_PROXY is set")


def test_sglang_gives_token_ids_in_its_own_way(project, serve):
    server = serve(like_sglang=True, scores=True, slips=[8, 0.5])
    run = project.gate(url=server.url, stage=stages((60, 4), (60, 16)))
    assert ("fidelity", 2) in run.expect(1, "By token scores").failed
