"""A real NVIDIA GPU, which nothing else is using. Run with ``pytest -m gpu``."""

import os
import shutil
import subprocess
import sys

import pytest

from pytest_batchgpu.machine.nvml import Nvml
from tests.support import ROOT, read_jsonl, stages

LAYERS = {"cuda": 16, "cpu": 1}
"""A layer has 64 MiB of weights."""
on_a_gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=on_a_gpu),
        pytest.param("cpu", marks=[pytest.mark.model, pytest.mark.slow]),
    ],
)
PRELUDE = """
import subprocess, sys, time

def smi(gpu, field):
    query = [f"--query-gpu={field}", f"--id={gpu.uuid}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip()
"""


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def engine(project, device, tmp_path_factory):
    """The settings for transformers on a random model."""
    if device == "cuda":
        if not (shutil.which("nvidia-smi") and Nvml().info.gpus):
            pytest.skip("This machine has no NVIDIA GPU.")
        del project.env["CUDA_VISIBLE_DEVICES"]
        project.env |= {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
    project.env["HF_HUB_OFFLINE"] = "1"
    model = tmp_path_factory.getbasetemp() / f"random-{device}"
    if not model.exists():
        script = ROOT / "tests" / "real" / "random_model.py"
        subprocess.run([sys.executable, script, model, str(LAYERS[device])], check=True)
    settings = {"engine": "transformers", "model": model, "engine_args": {"device": device}}
    project.configure(**settings)
    return settings


BURN = """
import torch

square = torch.rand(8192, 8192, device="cuda")
(square @ square).sum().item()
print(flush=True)
while True:
    (square @ square).sum().item()
"""
SAMPLER = """
def test_it(gpu_info, gpu_sampler):
    gpu = gpu_info.gpus[0]
    assert (gpu.name, gpu_info.driver) == (smi(gpu, "name"), smi(gpu, "driver_version"))
    assert abs(gpu.memory_bytes / 2**20 - float(smi(gpu, "memory.total"))) < 2
    with gpu_sampler.measure() as idle:
        time.sleep(2)
    with subprocess.Popen([sys.executable, "burn.py"], stdout=subprocess.PIPE) as burner:
        try:
            assert burner.stdout.readline()
            time.sleep(3)
            with gpu_sampler.measure() as busy:
                fields = "memory.used,utilization.gpu,power.draw,temperature.gpu"
                mib, percent, watts, celsius = map(float, smi(gpu, fields).split(","))
                time.sleep(4)
        finally:
            burner.kill()
    usage = busy.summary
    print(idle.summary, usage, mib, percent, watts, celsius)
    assert idle.summary.computing_share == 0
    assert usage.computing_share > 0.95
    assert abs(usage.mean_utilization - percent / 100) < 0.1
    assert abs(usage.peak_vram_bytes / 2**20 - mib) < 64
    assert abs(usage.peak_temperature_c - celsius) < 10
    assert 0.75 < usage.energy_j / usage.duration_s / watts < 1.25
"""


@on_a_gpu
def test_the_sampler_agrees_with_nvidia_smi(project, engine):
    project.write("burn.py", BURN)
    project.write("test_user.py", PRELUDE + SAMPLER)
    only_one = {"CUDA_VISIBLE_DEVICES": Nvml().info.gpus[0].uuid}
    print(project.pytest("-s", env=only_one).expect(0, "1 passed").output)


RELEASE = """
def test_it(gpu_info, engine_factory):
    def used():
        return float(smi(gpu_info.gpus[0], "memory.used"))

    before = used()
    engine = engine_factory()
    assert engine.generate(["1 2 3"], max_tokens=8)[0].output_tokens == 8
    assert used() > before + 1000
    engine.stop()
    assert used() < before + 256
"""


@on_a_gpu
def test_the_memory_is_back_when_an_engine_has_stopped(project, engine):
    project.write("test_user.py", PRELUDE + RELEASE)
    project.pytest().expect(0, "1 passed")


ALONE = """
def test_it(gpu_info, fresh_engine):
    with open("turns", "a") as turns:
        print("in", smi(gpu_info.gpus[0], "memory.used"), file=turns, flush=True)
        time.sleep(3)
        print("out", smi(gpu_info.gpus[0], "memory.used"), file=turns)
"""


@on_a_gpu
def test_two_runs_take_turns(project, engine):
    project.write("test_user.py", PRELUDE + ALONE)
    for process in [project.start("pytest", "-p", "no:cacheprovider") for _ in range(2)]:
        project.finish(process).expect(0, "1 passed")
    turns = (project.path / "turns").read_text().split()
    used = [float(mib) for mib in turns[1::2]]
    assert turns[::2] == ["in", "out", "in", "out"]
    assert max(used) - min(used) < 256


@on_each_device
def test_warm_against_fresh(project, engine, device):
    limits = {"min_accuracy": 0, "max_truncated": 1, "max_unreadable": 1, "max_p99": "60s"}
    tokens = 128 if device == "cuda" else 4
    settings = {"stage": stages((16, 8)), "study": {"chunk_size": 8, "batch_size": 8}}
    run = project.gate("--gpu-reuse", gates=limits, max_tokens=tokens, **settings, **engine)
    print(run.expect(0).output)
    warm, fresh = (run.report["reuse"][mode] for mode in ("reuse", "reload"))
    texts = {(r["step"], r["id"]): r["text"] for r in run.records}
    same = [text == texts["reload", id_] for (step, id_), text in texts.items() if step == "reuse"]
    assert (warm["model_loads"], fresh["model_loads"], len(same)) == (1, 2, 16)
    assert sum(same) >= 12, "a near tie can part a few"
    if device == "cuda":
        samples = read_jsonl(run.folder / "samples.jsonl")
        assert {s["holds_a_model"] for s in samples if s["phase"] == "loading"} == {False, True}
        assert min(warm["idle_share"], fresh["idle_share"]) > 0
        assert fresh["wall_clock_s"] > warm["wall_clock_s"]
        assert run.report["stages"][0]["usage"]["peak_vram_bytes"] > 2**30
