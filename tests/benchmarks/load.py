"""Our real ``pytest --gpu-stage`` path beside other load testers, on one paced server.

Arguments name the peers to add: ``rust``, ``vllm``, ``aiperf=PROGRAM``, ``guidellm=PROGRAM``.
``scale`` adds 4,096 streams, and ten times the records. With ``stays-open``, the server ignores
``Connection: close``.
"""

import contextlib
import json
import resource
import subprocess
import sys
import threading
import time
import urllib.request
from functools import partial
from pathlib import Path

import psutil

from pytest_batchgpu.stats import percentile
from tests.benchmarks.common import (
    by_turns,
    cost_of,
    paced_server,
    scratch_project,
    show,
    vllm_python,
)
from tests.support import MODEL, stages

STREAMS, TOKENS, TRUE_S = 256, 128, 2.71
SIZES = (256, 2304)


def ours(project, url, count, streams=STREAMS):
    project.write(
        "d.jsonl", [{"question": f"What is {n} less {n - 7}?", "answer": 7} for n in range(count)]
    )
    project.configure(
        url=url,
        dataset="d.jsonl",
        max_tokens=2 * TOKENS,  # An answer that uses its whole limit is cut off.
        stage=stages((count, streams)),
        gates={"max_p99": "1h"},
    )
    command = [sys.executable, "-m", "pytest", "-p", "batchgpu", "--gpu-stage=1", "--gpu-out=run"]
    return command, lambda: read(project, "run/report.json")["stages"][0]["latency_s"]["p99"]


def vllm_bench(*program):
    def client(project, url, count):
        options = {
            "backend": "openai-chat", "base-url": url, "endpoint": "/v1/chat/completions",
            "model": MODEL, "dataset-name": "random", "random-input-len": 32,
            "random-output-len": TOKENS, "num-prompts": count, "max-concurrency": STREAMS,
            "percentile-metrics": "e2el", "metric-percentiles": 99, "result-filename": "r.json",
        }  # fmt: skip
        command = [*program, "bench", "serve", *flags(options), "--save-result", "--disable-tqdm"]
        return command, lambda: read(project, "r.json")["p99_e2el_ms"] / 1000

    return client


def aiperf(program):
    def client(project, url, count):
        options = {
            "url": url, "model": MODEL, "endpoint-type": "chat", "concurrency": STREAMS,
            "request-count": count, "isl": 32, "osl": TOKENS, "artifact-dir": "a",
            "ui-type": "none",
        }  # fmt: skip
        command = [
            program,
            "profile",
            *flags(options),
            "--streaming",
            "--no-gpu-telemetry",
            "--no-server-metrics",
        ]
        return (
            command,
            lambda: read(project, "a/profile_export_aiperf.json")["request_latency"]["p99"] / 1000,
        )

    return client


def guidellm(program):
    def client(project, url, count):
        options = {
            "backend": f"kind=openai_http,target={url},model={MODEL}",
            "profile": f"kind=concurrent,streams={STREAMS}",
            "constraint": f"kind=max_requests,count={count}",
            "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}",
            "output": "kind=json,path=g.json",
        }

        def p99():
            latency = read(project, "g.json")["benchmarks"][0]["metrics"]["request_latency"]
            return latency["successful"]["percentiles"]["p99"]

        return [program, "run", *flags(options), "--disable-console"], p99

    return client


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def read(project, name):
    return json.loads((project.path / name).read_text())


def measure(client, url, count, *more, **options):
    """CPU and memory are the whole process tree's. Shared pages count once."""
    with scratch_project() as project, (project.path / "log").open("w") as log:
        command, p99 = client(project, url, count, *more)
        began, peak, cpu = time.monotonic(), [0], {}
        process = subprocess.Popen(
            command, cwd=project.path, env=project.env, stdout=log, stderr=log, **options
        )

        def watch(root):
            while process.returncode is None:
                with contextlib.suppress(psutil.Error):
                    tree = [root, *root.children(recursive=True)]
                    peak[0] = max(
                        peak[0],
                        sum(each.memory_full_info().pss for each in tree) / 1e6 if tree[1:] else 0,
                    )
                    cpu.update({each.pid: sum(each.cpu_times()[:2]) for each in tree})
                time.sleep(1)

        threading.Thread(target=watch, args=[psutil.Process(process.pid)]).start()
        try:
            cost = cost_of(process)
        except AssertionError as error:
            error.add_note((project.path / "log").read_text()[-3000:])
            raise
        with urllib.request.urlopen(f"{url}/truth") as response:
            truth = json.load(response)
        cost = cost._replace(
            cpu_s=max(cost.cpu_s, sum(cpu.values())), peak_mb=max(cost.peak_mb, peak[0])
        )
        return cost, p99(), truth | {"start_s": truth["first"] - began}


def figures_of(client, url):
    (small, _, _), (large, p99, truth) = (measure(client, url, count) for count in SIZES)
    per_token = 1e6 * (large.cpu_s - small.cpu_s) / (SIZES[1] - SIZES[0]) / TOKENS
    errors = (seconds / TRUE_S - 1 for seconds in (p99, percentile(truth["latencies"], 99)))
    return per_token, *errors, truth["start_s"], large.peak_mb


def compare(clients, *server_options):
    with paced_server(*server_options) as url:
        found = by_turns({name: partial(figures_of, each, url) for name, each in clients.items()})
    rows = [["client", "CPU µs/token", "p99 error", "server's own", "first request s", "peak MB"]]
    for name, medians in found.items():
        rows.append([name, *map(format, medians, [".1f", "+.1%", "+.1%", ".2f", ".0f"])])
    show(*rows)


def scale():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    usual_limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))}
    with paced_server(gap_s=0.1) as url:  # At its usual pace, it could not serve so many.
        truth = measure(ours, url, 4096, 4096, **usual_limit)[2]
        print(f"Of 4,096 streams, the server had {truth['peak']:,} open at once.")
    with paced_server(gap_s=0) as url:
        small, large = (measure(ours, url, count)[0] for count in (2000, 20_000))
        print(f"Ten times the records took {large.seconds / small.seconds:.1f} times as long,")
        print(f"and memory went from {small.peak_mb:.0f} to {large.peak_mb:.0f} MB.")


asked = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
clients = {"pytest-batchgpu": ours}
if "rust" in asked:
    rust = next(Path(vllm_python()).parent.parent.glob("lib/*/site-packages/vllm/vllm-rs"))
    clients["vLLM's Rust client"] = vllm_bench(str(rust))
if "vllm" in asked:
    clients["vllm bench serve"] = vllm_bench(vllm_python(), "-m", "vllm.entrypoints.cli.main")
clients |= {
    name: make(asked[name])
    for name, make in (("aiperf", aiperf), ("guidellm", guidellm))
    if name in asked
}
compare(clients, *asked.keys() & {"stays-open"})
if "scale" in asked:
    scale()
