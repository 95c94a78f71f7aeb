"""Shared by the benchmarks. Run one as ``python -m tests.benchmarks.NAME``, on a quiet machine."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu.report.terminal import aligned
from tests.support import MODEL, Project

RUNS = 5
VLLM_ARGUMENTS = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True}
VLLM_FLAGS = ["--dtype=float32", "--max-model-len=1024", "--enforce-eager"]


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mb: float


@contextlib.contextmanager
def scratch_project():
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        del project.env["CUDA_VISIBLE_DEVICES"]
        project.env |= {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "DO_NOT_TRACK": "1",
        }
        yield project


@contextlib.contextmanager
def paced_server(*options, gap_s=0.02):
    command = [sys.executable, Path(__file__).with_name("paced_server.py"), str(gap_s), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def vllm_python():
    return os.environ["BATCHGPU_TEST_VLLM_PYTHON"]


def vllm_settings(route="vllm"):
    return {
        "engine": route,
        "engine_python": vllm_python(),
        "model": MODEL,
        "engine_args": VLLM_ARGUMENTS,
    }


def cost_of(process):
    """Waits for a process that has just started. Its output must not go to a pipe."""
    began = time.monotonic()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"{process.args} exited with {process.returncode}"
    return Cost(
        time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    )


def timed_job(project, command, log, limits=()):
    """Return a job's seconds from its start, and from when ``log`` says that it has loaded."""
    log, env = project.path / log, project.env | {"PYTHONUNBUFFERED": "1"}
    with (project.path / "log").open("w") as file:
        began, loaded = time.monotonic(), None
        process = subprocess.Popen(
            [*project.launcher, *command], cwd=project.path, env=env, stdout=file, stderr=file
        )
        while process.poll() is None:
            time.sleep(0.1)
            if not loaded and log.exists() and "init engine" in log.read_text():
                loaded = time.monotonic()
    ended = time.monotonic()
    assert process.returncode == 0, (project.path / "log").read_text()
    project.batchgpu("audit", "--input=in.jsonl", "--output=out", *limits).expect(0)
    for file in project.path.glob("out*"):
        file.unlink()
    return ended - began, ended - loaded


def batch_line(id_, body, model):
    url = "/v1/chat/completions"
    return {"custom_id": id_, "method": "POST", "url": url, "body": body | {"model": model}}


def by_turns(trials):
    """Return each trial's median figures, by its name. They take turns, as the machine drifts."""
    rounds = [[trial() for trial in trials.values()] for _ in range(RUNS)]
    return {
        name: [*map(statistics.median, zip(*runs, strict=True))]
        for name, runs in zip(trials, zip(*rounds, strict=True), strict=True)
    }


def show(*rows):
    print(*aligned([[str(cell) for cell in row] for row in rows]), "", sep="\n", flush=True)
