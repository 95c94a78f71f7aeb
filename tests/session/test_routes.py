"""Every kind of batch, through stages, ``batchgpu run`` and ``batchgpu audit``."""

import json
import sys

import pytest

from tests.support import FAKES, read_jsonl, stages

ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": ORDER}}]
STRUCTURED = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
CHAT = "/v1/chat/completions"


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def image(text):
    return [{"type": "image_url", "image_url": {"url": f"data:,{text}"}}]


KINDS = {
    "embeddings": ("/v1/embeddings", lambda text: {"input": text}),
    "packed": ("/embeddings", lambda t: {"input": ["A", t], "encoding_format": "base64"}),
    "score": ("/score", lambda text: {"text_1": "Late?", "text_2": [f"Not {text}", text]}),
    "rerank": ("/v2/rerank", lambda text: {"query": "Late?", "documents": [f"Not {text}", text]}),
    "responses": ("/v1/responses", lambda text: {"input": chat(text)["messages"]}),
    "tools": (CHAT, lambda text: chat(text, tools=TOOLS, tool_choice="required")),
    "structured": (CHAT, lambda text: chat(text, response_format=STRUCTURED)),
    "choices": (CHAT, lambda text: chat(text, n=2)),
    "images": (CHAT, lambda text: chat(image(text))),
}


def batch(kind, count, models=("m",)):
    url, body = KINDS[kind]
    return [
        {
            "custom_id": f"{kind}-{n}",
            "url": url,
            "body": {"model": models[n % len(models)], **body(f"Where is order {1000 + n}")},
        }
        for n in range(count)
    ]


@pytest.fixture
def server(serve):
    program = [sys.executable, FAKES / "routes_server.py"]
    return lambda **script: serve(command=[*program, json.dumps(script)])


@pytest.fixture
def gate(project):
    def gate(rows, *arguments, **settings):
        usual = {"dataset": project.write("d.jsonl", rows), "stage": stages((20, 10))}
        return project.gate(*arguments, **usual | settings)

    return gate


@pytest.fixture
def run_job(project):
    def run_job(rows, *arguments):
        project.write("in.jsonl", rows)
        return project.batchgpu("run", "--input=in.jsonl", "--output=out.jsonl", *arguments)

    return run_job


@pytest.mark.parametrize("kind", ["embeddings", "tools", "responses", "images"])
def test_a_rehearsal_with_a_window_passes(gate, server, kind):
    settings = {"window": {"duration": "1h", "records": 1000, "model_load": 1}}
    settings |= {"stage": stages((40, 8), (64, 32), rehearse=True), "job": {"schedules": 0}}
    run = gate(batch(kind, 64), url=server().url, max_tokens=32, **settings).expect(0)
    assert "could not be traced" not in run.output
    assert "were padded" in run.gate("long_inputs", 2)["message"]
    assert run.gate("fidelity", 2)["verdict"] == run.gate("window", 2)["verdict"] == "pass"


def test_each_line_of_a_mixed_file_goes_to_its_own_url(gate, server):
    ours, rows = server(), [row for kind in KINDS for row in batch(kind, 8)]
    gate(rows, url=ours.url, stage=stages((72, 8), (72, 32))).expect(0)
    paths = {key.split()[0].rpartition("/")[2] for key in ours.stats}
    assert paths == {"completions", "embeddings", "responses", "score", "rerank"}


@pytest.mark.parametrize("kind", ["embeddings", "tools"])
def test_swapping_two_in_a_hundred_under_load_fails(gate, server, kind):
    run = gate(batch(kind, 500), url=server(swaps=0.02).url, stage=stages((500, 16), (500, 64)))
    assert run.expect(1).failed == {("fidelity", 2)}


def test_numbers_that_all_drift_under_load_fail(gate, server):
    run = gate(batch("embeddings", 96), url=server(drift=0.3).url, stage=stages((96, 8), (96, 48)))
    run.expect(1, "The typical answer moved")


def test_another_models_embeddings_fail_against_a_baseline(gate, project, server):
    rows, loose = batch("embeddings", 20), {"max_throughput_drop": 1, "max_latency_rise": 99}
    gate(rows, url=server().url, out="old").expect(0)
    same = gate(rows, url=server().url, baseline="old", gates=loose).expect(0)
    assert "only texts" not in same.output
    gate(rows, url=server(seed="new").url, baseline="old", gates=loose).expect(1, "20 of 20")
    project.batchgpu("compare", "old", "run").expect(1, "moved far")
    project.batchgpu("compare", "old", "run", "--set=gates.max_spoiled=1").expect(0)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("embeddings", "not a list of finite numbers"),
        ("rerank", "not a finite number"),
        ("responses", "is empty: raise max_tokens"),
        ("tools", "the call of track does not fit its schema at $.order"),
        ("structured", "the answer does not fit its schema at $.order"),
    ],
)
def test_a_stage_and_a_job_fail_the_same_replies(gate, run_job, project, server, kind, why):
    rows, url = batch(kind, 20), server(hollow=True).url
    in_stage = {each["id"] for each in gate(rows, url=url).expect(1, why).records if each["error"]}
    run_job(rows, "--url", url, "--attempts=1").expect(1, "10 done, 10 failed")
    saved = read_jsonl(project.path / "out.jsonl")
    assert {row["custom_id"] for row in saved if row["error"]} == in_stage
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl").expect(1)


def test_an_answer_that_used_up_its_limit_is_not_tried_again(run_job, server):
    ours = server(hollow=True)
    run_job(batch("responses", 4), "--url", ours.url).expect(1, "2 failed")
    assert ours.stats == {"/v1/responses m": 4}


def test_a_schema_in_the_request_is_all_that_the_scorer_needs(gate, server):
    rows = [{"question": f"Order {n}", "answer": {"order": n, "urgent": False}} for n in range(30)]
    sampling = {"response_format": STRUCTURED}
    run = gate(rows, url=server().url, sampling=sampling, stage=stages((30, 10))).expect(0)
    assert "field urgent 30 66.7%" in " ".join(run.output.split())


def test_an_unknown_route_is_relayed_by_a_job_and_refused_by_a_stage(gate, run_job, server):
    rows, url = [row | {"url": "/v1/moderations"} for row in batch("embeddings", 2)], server().url
    gate(rows, url=url).expect(4, "line 1: a stage cannot judge the answers of /v1/moderations")
    run_job(rows, "--url", url).expect(0, "2 done")


@pytest.mark.parametrize(
    ("kind", "why"), [("tools", "tools"), ("score", "serve /v1/score"), ("images", "only text")]
)
def test_what_an_engine_cannot_do_is_refused_before_its_load(gate, run_job, kind, why):
    never_starts = {"engine": "transformers", "model": "m", "engine_python": "/bin/false"}
    gate(batch(kind, 20), **never_starts).expect(4, why, 'engine = "vllm-serve"')
    run_job(batch(kind, 2), "--engine=transformers").expect(4, "line 1", why)


def test_lines_go_to_their_own_models_unless_a_setting_names_one(gate, server):
    rows = batch("choices", 20, models=["sql", "chat"])
    ours = server(models=["base", "chat", "sql"])
    run = gate(rows, url=ours.url, stage=stages((20, 10), rehearse=True), job={"schedules": 0})
    figures = [(each["model"], each["records"]) for each in run.expect(0).report["models"]]
    assert figures == [("chat", 10), ("sql", 10)]
    assert {each["model"] for each in run.records if each["id"] == "choices-0"} == {"sql"}
    assert run.report["resume"]["1"]["trials"][0]["answers_matched"]

    ours = server(models=["base", "chat", "sql"])
    gate(rows, url=ours.url, model="base").expect(0, "every request goes to base")
    assert list(ours.stats) == [f"{CHAT} base"]
    gate(rows, url=server(models=["chat"]).url).expect(4, "The requests name sql")


@pytest.mark.parametrize(
    ("option", "models"), [([], {"sql", "chat"}), (["--model=chat"], {"chat"})]
)
def test_so_do_a_jobs(run_job, project, server, option, models):
    url = server(models=["base", "chat", "sql"]).url
    run_job(batch("choices", 4, models=["sql", "chat"]), "--url", url, *option).expect(0)
    saved = read_jsonl(project.path / "out.jsonl")
    assert {row["response"]["body"]["model"] for row in saved} == models
