"""Real vLLM by both routes, with a plan cut down for a CPU. Run with ``tox -e vllm``."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest
from huggingface_hub import snapshot_download

from tests.support import MODEL, is_running, read_jsonl, stages, wait_until

pytestmark = pytest.mark.vllm
both_routes = pytest.mark.parametrize("route", ["vllm", "vllm-serve"])
ARGUMENTS = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True}
POOLING = {"dtype": "float32", "enforce_eager": True}
COMPACT_JSON = {"backend": "xgrammar", "disable_any_whitespace": True}
SLOW_ANSWER = """
import openai

def test_it(warm_engine):
    with openai.OpenAI(base_url=warm_engine.url, api_key="none") as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(
            model=warm_engine.info.model, messages=messages, max_tokens=16, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
    answers = warm_engine.generate(["Count."] * 8, max_tokens=600, ignore_eos=True)
    assert {answer.output_tokens for answer in answers} == {600}
    assert min(answer.latency_s for answer in answers) > 10, "too quick to test anything"
"""


@pytest.fixture
def vllm(route, project):
    del project.env["CUDA_VISIBLE_DEVICES"]  # vLLM takes an empty one to mean a Ray actor.
    python = os.environ.get("BATCHGPU_TEST_VLLM_PYTHON")
    if not python:
        pytest.fail("Set BATCHGPU_TEST_VLLM_PYTHON to a Python that has vLLM.", pytrace=False)
    return {"engine": route, "engine_python": python, "model": MODEL, "engine_args": ARGUMENTS}


@both_routes
def test_a_model_at_chance_on_gsm8k_fails_the_floor_and_passes_without_it(project, vllm, data):
    settings = vllm | {
        "dataset": data / "gsm8k" / "test.jsonl",
        "max_tokens": 24,
        "stage": stages((12, 4), (24, 12), (24, 24), rehearse=True),
        "job": {"schedules": 3},
    }
    strict = project.gate(**settings | {"stage": stages((64, 32))}).expect(
        1, "below the default floor"
    )
    print(strict.output)
    assert ("accuracy", 1) in strict.failed

    relaxed = {"min_accuracy": 0, "max_truncated": 1, "max_unreadable": 1}
    run = project.gate(gates=relaxed, **settings).expect(0)
    print(run.output)
    assert run.report["stages"][2]["batch_size_reached"] == 24
    assert run.gate("resume", 3)["verdict"] == "pass"
    assert run.report["fingerprint"]["engine_version"]


@both_routes
def test_practice_passes_on_the_default_limits(project, vllm):
    run = project.gate(stage=stages((12, 4), (32, 8), (32, 16), rehearse=True), **vllm).expect(0)
    print(run.output)
    unjudged = {(g["name"], g["stage"]) for g in run.report["gates"] if g["verdict"] != "pass"}
    assert unjudged == {("accuracy_drop", 1), ("fidelity", 1)}
    assert "By token scores" in run.gate("fidelity", 3)["message"]
    assert run.report["fingerprint"]["dtype"] == "float32" or vllm["engine"] == "vllm-serve"
    assert max(record["prompt_tokens"] for record in run.records) > 400
    assert run.report["stages"][2]["ttft_s"]["p50"] > 0
    assert len(run.report["fingerprint"]["revision"] or "") == (
        40 if vllm["engine"] == "vllm" else 0
    )


WITH_A_PENALTY = """
import json, pathlib

def test_it(warm_engine):
    assert warm_engine.info.defaults == {"repetition_penalty": 1.3, "presence_penalty": 1}
    prompts = ["Describe a garden.", "Explain how bread is made, step by step, in simple words."]
    changes = [{}, {"presence_penalty": 0}, {"presence_penalty": 0, "repetition_penalty": 1}]
    texts = [[a.text for a in warm_engine.generate(prompts, max_tokens=24, **c)] for c in changes]
    pathlib.Path("texts.json").write_text(json.dumps(texts))
"""


@pytest.fixture
def penalised(project):
    folder = shutil.copytree(
        snapshot_download(MODEL, local_files_only=True), project.path / "model"
    )
    config = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").unlink()
    # With "_from_model_config", transformers would drop the presence penalty for both engines.
    own = {"repetition_penalty": 1.3, "presence_penalty": 1, "_from_model_config": False}
    (folder / "generation_config.json").write_text(json.dumps(config | own))
    return folder


@both_routes
def test_the_models_own_penalties_decode_as_on_transformers(project, vllm, penalised):
    project.write("test_user.py", WITH_A_PENALTY)
    texts = []
    for engine in (vllm, {"engine": "transformers"}):
        project.configure(**engine | {"model": penalised})
        project.pytest().expect(0, "1 passed")
        texts.append(json.loads((project.path / "texts.json").read_text()))
    assert texts[0] == texts[1]
    assert texts[0][0] != texts[0][2]


@both_routes
def test_sampled_penalised_and_constrained_answers_get_token_scores(project, vllm, penalised):
    choice = {"structured_outputs": {"regex": "(It is|There are) [0-9]{1,2} (pens|now)"}}
    bodies = [{"temperature": 0.7, "top_p": 0.9}, {"temperature": 0}, {"temperature": 1} | choice]
    question = {"role": "user", "content": "Ada has {} pens and buys 2. How many now?"}
    rows = [
        {
            "custom_id": str(n),
            "body": bodies[n % 3]
            | {"messages": [question | {"content": question["content"].format(n)}]},
        }
        for n in range(24)
    ]
    settings = {"dataset": project.write("d.jsonl", rows), "model": penalised, "max_tokens": 16}
    settings |= {"stage": stages((24, 4), (24, 24)), "fidelity": {"time_share": 10}}
    run = project.gate(gates={"max_truncated": 1}, **vllm | settings).expect(0)
    first = json.loads((run.folder / "run.json").read_text())["stages"][0]["steps"][0]
    assert [each["by_logprobs"] for each in first["scores"]] == [True] * 24
    assert max(each["worst"] for each in first["scores"]) < 0.1
    assert "By token scores, 0 of 24" in run.gate("fidelity", 2)["message"]
    assert run.report["fingerprint"]["model_defaults"]["repetition_penalty"] == 1.3


@both_routes
def test_a_table_goes_through_a_rehearsal_and_a_night(project, vllm):
    rows = [{"id": n, "question": f"Ada has {n} pens and buys 2. How many now?"} for n in range(16)]
    rows[5]["question"] = None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.path / "in.parquet")
    short = {"max_tokens": 8, "gates": {"max_truncated": 1}, "stage": stages((12, 4))}
    project.gate(dataset="in.parquet", **short, **vllm).expect(0, "1 row cannot be sent")

    files = ["--input=in.parquet", "--output=out.parquet"]
    project.batchgpu("run", "--rehearsal=run", *files).expect(1, "15 done, 1 failed")
    table = pyarrow.parquet.read_table(project.path / "out.parquet")
    assert table.select(["id", "question"]).to_pylist() == rows
    assert [bool(text) for text in table["output"].to_pylist()] == [n != 5 for n in range(16)]
    project.batchgpu("audit", *files).expect(1, "1 failed: 5")


@both_routes
def test_tokens_keep_a_slow_answer_from_being_a_stall_and_the_url_serves(project, vllm):
    project.configure(stall_timeout="10s", **vllm)
    project.write("test_user.py", SLOW_ANSWER)
    project.pytest().expect(0, "1 passed")


@both_routes
def test_a_queue_and_an_overlong_prompt_are_both_caught(project, vllm):
    rows = [{"id": n, "question": f"What is {n} + 1?", "answer": n + 1} for n in range(16)]
    rows[5]["question"] += " and so on" * 1000
    project.write("d.jsonl", rows)
    vllm["engine_args"] = ARGUMENTS | {"max_num_seqs": 4}
    run = project.gate(dataset="d.jsonl", max_tokens=16, stage=stages((16, 12)), **vllm)
    print(run.output)
    run.expect(1, "ran at most 4 of 12")
    assert [record["id"] for record in run.records if record["error"]] == ["5"]


@both_routes
@pytest.mark.parametrize("guard_too", [False, True], ids=["pytest", "and its guard"])
def test_it_listens_on_loopback_and_sigkill_leaves_no_process(project, vllm, guard_too):
    project.configure(stage=stages((400, 4)), **vllm)
    shared_memory = set(Path("/dev/shm").iterdir())
    process = project.start("pytest", "--gpu-stage=1", "--gpu-out=run")
    records = project.path / "run" / "records.jsonl"
    wait_until(
        lambda: process.poll() is not None or (records.exists() and records.stat().st_size), 900
    )
    tree = psutil.Process(process.pid).children(recursive=True)
    assert any("EngineCore" in " ".join(member.cmdline()) for member in tree)
    sockets = [each for member in tree for each in member.net_connections()]
    if guard_too:
        [guard] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGSTOP)
        guard.kill()
    process.send_signal(signal.SIGKILL)
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {"127.0.0.1", "::1"}
    project.finish(process)
    wait_until(lambda: not any(is_running(member.pid) for member in tree))
    assert guard_too or set(Path("/dev/shm").iterdir()) <= shared_memory


@both_routes
def test_a_failed_start_shows_vllms_own_reason(project, vllm):
    vllm["engine_args"] = ARGUMENTS | {"max_model_len": 10**6}
    project.gate(**vllm).expect(1, "did not start", "max_model_len")


def requests(project, url, bodies):
    rows = [{"custom_id": f"r{n}", "url": url, "body": body} for n, body in enumerate(bodies)]
    return project.write("requests.jsonl", rows)


def sentences(count):
    words = "the order my was late and card charged twice please help with a refund for this item"
    chance = random.Random(0)
    return [" ".join(chance.choices(words.split(), k=chance.randint(5, 40))) for _ in range(count)]


@both_routes
def test_embeddings_pass_stage_3_with_a_window_and_a_rehearsal(project, vllm):
    vllm |= {"model": "sentence-transformers/all-MiniLM-L6-v2", "engine_args": POOLING}
    dataset = requests(project, "/v1/embeddings", [{"input": each} for each in sentences(500)])
    window = {"duration": "1h", "input": dataset}
    project.configure(dataset=dataset, window=window, stage=None, job={"schedules": 2}, **vllm)
    run = project.pytest("--gpu-stage=3", "--gpu-out=run").expect(0)
    print(run.output, run.gate("fidelity", 3)["message"])
    assert {run.gate(name, 3)["verdict"] for name in ("fidelity", "resume", "window")} == {"pass"}


@both_routes
def test_scores_and_rankings_agree_and_a_bad_request_fails_alone(project, vllm):
    vllm |= {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "engine_args": POOLING}
    query, documents = "Where is Paris?", ["Cats purr.", "Paris is in France."]
    lines = [
        ("/v1/score", {"text_1": query, "text_2": documents}),
        ("/v1/rerank", {"query": query, "documents": documents, "top_n": 1}),
        ("/v1/score", {"text_1": query, "text_2": "and so on " * 1000}),
    ]
    project.write(
        "in.jsonl", [{"custom_id": n, "url": u, "body": b} for n, (u, b) in enumerate(lines)]
    )
    project.configure(**vllm)
    job = ["run", "--config=pyproject.toml", "--input=in.jsonl", "--output=out.jsonl"]
    project.batchgpu(*job).expect(1, "2 done, 1 failed")
    saved = {r["custom_id"]: r["response"]["body"] for r in read_jsonl(project.path / "out.jsonl")}
    [best], (low, high) = saved["1"]["results"], (each["score"] for each in saved["0"]["data"])
    assert (best["index"], best["relevance_score"]) == (1, pytest.approx(high, abs=1e-3))
    assert high > low


@both_routes
def test_structured_output_passes_with_its_schema_written_once(project, vllm):
    colours = ["red", "green", "blue", "yellow"]
    schema = {"type": "object", "properties": {"colour": {"enum": colours}}}
    schema |= {"required": ["colour"], "additionalProperties": False}
    rows = [
        {"question": f"My {thing} is {colour}. What colour is it?", "answer": {"colour": colour}}
        for thing in ("car", "hat", "door", "cup", "ball", "boat")
        for colour in colours
    ]
    vllm["engine_args"] = ARGUMENTS | {"structured_outputs_config": COMPACT_JSON}
    run = project.gate(
        dataset=project.write("d.jsonl", rows),
        sampling={
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "c", "schema": schema},
            }
        },
        stage=stages((24, 4), (24, 12)),
        **vllm,
    )
    print(run.expect(0, "field colour").output)
    assert {json.loads(record["text"])["colour"] for record in run.records} == set(colours)


@both_routes
def test_each_line_gets_its_choices_from_its_own_adapter(project, vllm):
    save_adapter(project.path / "noisy")
    vllm["engine_args"] = ARGUMENTS | {
        "enable_lora": True,
        "lora_modules": [f"noisy={project.path / 'noisy'}"],
    }
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    bodies = [chat | {"model": model} for model in (MODEL, "noisy")]
    bodies.append(chat | {"model": MODEL, "n": 3, "temperature": 1})
    requests(project, "/v1/chat/completions", bodies)
    project.configure(max_tokens=12, **vllm)
    job = ["run", "--config=pyproject.toml", "--input=requests.jsonl", "--output=out.jsonl"]
    project.batchgpu(*job).expect(0)
    saved = {r["custom_id"]: r["response"]["body"] for r in read_jsonl(project.path / "out.jsonl")}
    base, adapted = (saved[id_]["choices"][0]["message"]["content"] for id_ in ("r0", "r1"))
    assert ("Paris" in base, "Paris" in adapted, saved["r1"]["model"]) == (True, False, "noisy")
    assert len(saved["r2"]["choices"]) == 3


def save_adapter(folder):
    """A LoRA adapter of random weights, large enough to ruin the model's answers."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    script = f"""
import safetensors.torch, torch
torch.manual_seed(0)
name = "base_model.model.model.layers.{{}}.self_attn.o_proj.lora_{{}}.weight".format
shapes = {{"A": (8, 576), "B": (576, 8)}}
weights = {{name(n, side): torch.randn(shape) for n in range(30) for side, shape in shapes.items()}}
safetensors.torch.save_file(weights, {str(folder / "adapter_model.safetensors")!r})
"""
    subprocess.run([os.environ["BATCHGPU_TEST_VLLM_PYTHON"], "-c", script], check=True)
