"""Results on real models. Name one: sizes, study, run-batch, throughput or chat."""

import json
import subprocess
import sys
from functools import partial

from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.workload.workload import load_workload
from tests.benchmarks.common import (
    RUNS,
    VLLM_ARGUMENTS,
    VLLM_FLAGS,
    batch_line,
    by_turns,
    scratch_project,
    show,
    timed_job,
    vllm_python,
    vllm_settings,
)
from tests.support import MODEL, stages


def run_batch(source, output):
    return [
        vllm_python(),
        "-m",
        "vllm.entrypoints.cli.main",
        "run-batch",
        "-i",
        source,
        "-o",
        output,
        f"--model={MODEL}",
        *VLLM_FLAGS,
    ]


def sizes(project):
    for size in ("360M", "135M"):
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        project.gate(
            out=size, engine="transformers", model=model, max_tokens=32, stage=stages((64, 16))
        ).expect(0)
    print(project.batchgpu("compare", "360M", "135M").output)


def study(project):
    settings = {"max_tokens": 32, "stage": stages((48, 16)), "study": {"chunk_size": 16}}
    print(project.gate("--gpu-reuse", **vllm_settings(), **settings).output)


def resume_of_run_batch(project):
    settings = {
        "engine": "transformers",
        "model": MODEL,
        "max_tokens": 32,
        "stage": stages((4, 4), rehearse=True),
    }
    # A small max-num-seqs makes the output grow in steps, as a real night's does.
    job = {"command": [*run_batch("{input}", "{output}"), "--max-num-seqs=4"], "records": 48}
    print(project.gate("-k", "resume", job=job, **settings).output)


def throughput(project, records=192):
    """The two jobs take turns, and each loads the model itself."""
    workload = load_workload(
        validate({"dataset": "practice", "max_tokens": 32, "stage": stages((records, 1))})
    )
    project.write("in.jsonl", [batch_line(r.id, workload.request(r), MODEL) for r in workload])
    project.configure(**vllm_settings(), stage=None)  # The default plan has room for all at once.
    ours = [
        sys.executable,
        "-m",
        "pytest_batchgpu",
        "run",
        "--input=in.jsonl",
        "--output=out",
        "--config=pyproject.toml",
    ]
    jobs = {
        "vllm run-batch": (run_batch("in.jsonl", "out"), "log"),
        "batchgpu run": (ours, "out.engine.log"),
    }
    medians = by_turns({name: partial(timed_job, project, *job) for name, job in jobs.items()})
    show(
        [f"median of {RUNS}", "whole s", "after the load s"],
        *([name, *(f"{s:.1f}" for s in each)] for name, each in medians.items()),
        ["throughput ratio", *(f"{a / b:.2f}" for a, b in zip(*medians.values(), strict=True))],
    )


BARE_CHAT = """
import json, sys, time, vllm
if __name__ == "__main__":
    llm = vllm.LLM(sys.argv[1], **json.loads(sys.argv[2]))
    chats, greedy = json.load(open("chats.json")), vllm.SamplingParams(temperature=0, max_tokens=32)
    llm.chat(chats[-2:], vllm.SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    llm.reset_prefix_cache()
    began = time.monotonic()
    tokens = sum(len(each.outputs[0].token_ids) for each in llm.chat(chats, greedy, use_tqdm=False))
    open("rate", "w").write(str(tokens / (time.monotonic() - began)))
"""


def bare_chat(project, records=128):
    settings = {"dataset": "practice", "max_tokens": 32, "stage": stages((records, records))}
    workload = load_workload(validate(settings))
    project.write("chats.json", json.dumps([workload.request(r)["messages"] for r in workload]))
    command = [
        vllm_python(),
        project.write("bare.py", BARE_CHAT),
        MODEL,
        json.dumps(VLLM_ARGUMENTS),
    ]
    subprocess.run(command, cwd=project.path, env=project.env, check=True, capture_output=True)
    bare = float((project.path / "rate").read_text())
    ours = (
        project.gate(**vllm_settings(), **settings)
        .expect(0)
        .report["stages"][0]["output_tokens_per_s"]
    )
    print(f"LLM.chat: {bare:.1f} tokens/s. The vllm engine: {ours:.1f}. Ratio: {ours / bare:.2f}")


with scratch_project() as scratch:
    {
        "sizes": sizes,
        "study": study,
        "run-batch": resume_of_run_batch,
        "throughput": throughput,
        "chat": bare_chat,
    }[sys.argv[1]](scratch)
