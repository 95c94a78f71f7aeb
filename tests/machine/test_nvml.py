"""The real pynvml, against a C stand-in for the driver's library."""

import json
import subprocess
import sys

import pytest

from tests.fakes.nvml import GIB
from tests.support import read_jsonl, server_command

PROBE = """
import msgspec
from pytest_batchgpu.machine.nvml import Nvml
nvml = Nvml()
print(msgspec.json.encode([nvml.info, nvml.read()]).decode())
"""
NOT_SUPPORTED, NO_PERMISSION, DRIVER_MISMATCH, LOST, UNKNOWN = -3, -4, -18, -15, -999


def probe(project, **env):
    return json.loads(subprocess.check_output([sys.executable, "-c", PROBE], env=project.env | env))


def test_readings_are_in_plain_units(project, nvml):
    nvml.install(util=73, used=2 * GIB, events=0x1 | 0x4 | 0x40)
    info, [reading] = probe(project)
    assert info["gpus"] == [
        {"uuid": "GPU-000-fake", "name": "Fake L4", "memory_bytes": 24 * GIB, "index": 0}
    ]
    assert reading == {
        "uuid": "GPU-000-fake",
        "utilization": 0.73,
        "memory_bytes": 2 * GIB,
        "power_w": 70,
        "energy_j": 5,
        "temperature_c": 40,
        "throttles": ["power cap", "thermal"],
    }


def test_idle_is_not_throttling_and_unsupported_is_not_zero(project, nvml):
    nvml.install(util=NOT_SUPPORTED, used=NOT_SUPPORTED, power=UNKNOWN, energy=NO_PERMISSION)
    nvml.set(0, util=10)
    assert probe(project)[1] == [
        {"uuid": "GPU-000-fake", "utilization": 0.1, "temperature_c": 40, "throttles": []}
    ]


def test_an_older_driver_gives_memory_with_what_it_reserves(project, nvml):
    nvml.install(old_driver=1)
    assert probe(project)[1][0]["memory_bytes"] == 400 * 2**20


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["GPU-000", "GPU-001", "MIG-300", "MIG-301"]),
        ("1,0", ["GPU-001", "GPU-000"]),
        ("GPU-001", ["GPU-001"]),
        ("GPU-00", []),
        ("MIG-301-fake", ["MIG-301"]),
        ("2", ["MIG-300"]),
        ("0,-1,1", ["GPU-000"]),
        ("", []),
    ],
)
def test_cuda_visible_devices(project, nvml, visible, expected):
    nvml.install(count=3).set(2, migs=2, util=NO_PERMISSION, used=NO_PERMISSION)
    for instance in (300, 301):
        nvml.set(instance, used=GIB, total=10 * GIB)
    _, readings = probe(project, **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
    assert [reading["uuid"][:7] for reading in readings] == expected
    assert all(
        r.keys() == {"uuid", "memory_bytes"} for r in readings if r["uuid"].startswith("MIG")
    )


def test_a_broken_driver_is_never_a_reason_for_the_demo_or_the_cpu(project, nvml):
    nvml.install(init=DRIVER_MISMATCH)
    project.pytest("--gpu-stage=1").expect(4, "driver does not work", "version mismatch")
    project.gate(engine_command=server_command()).expect(1, "installed but does not work")


@pytest.mark.parametrize(("memory", "model"), [(24 * GIB, "7B"), (8 * GIB, "1.5B")])
def test_with_nothing_configured_a_model_is_chosen_to_fit(project, nvml, memory, model):
    nvml.install(total=memory)
    options = [
        "--gpu-dataset=practice",
        f"--gpu-set=engine_python={sys.executable}",
        "--collect-only",
    ]
    project.pytest("--gpu-stage=1", *options).expect(0, f"Qwen2.5-{model}-Instruct on vllm")


def engine_on(nvml, **script):
    lines = {"start": f"0 used {20 * GIB}\n0 util 90", "stop": "0 used 0\n0 util 0"}
    return server_command(
        gpu_script=nvml.script, **script | {"gpu_lines": lines | script.get("gpu_lines", {})}
    )


@pytest.mark.parametrize("error", [LOST, UNKNOWN])
def test_a_gpu_lost_mid_run_fails_the_stage(project, nvml, error):
    run = project.gate(engine_command=engine_on(nvml.install(), gpu_lines={"30": f"0 all {error}"}))
    run.expect(1, "GPU-000-fake was lost", "Stage 1 (batch 4) is the largest")


def test_samples_share_the_records_clock_and_carry_their_phase(project, nvml):
    limits = {
        "max_vram": "21GiB",
        "max_ram": "1GiB",
        "max_temp_storage": 0,
        "max_kv_cache": "20%",
        "max_preemptions": 5,
        "max_throttled": 0,
        "min_computing": "90%",
        "max_memory_growth": "50MB",
    }
    run = project.gate(
        engine_command=engine_on(nvml.install(count=2), delay=0.2), gates=limits
    ).expect(0)
    samples = read_jsonl(run.folder / "samples.jsonl")
    phases = {sample["phase"] for sample in samples} - {"scoring"}  # That one may be too short.
    assert phases == {"idle", "loading", "warming", "computing"}
    during = [
        s for s in samples if any(r["started_s"] < s["t"] < r["ended_s"] for r in run.records)
    ]
    assert {sample["phase"] for sample in during} == {"computing"}
    assert max(sample.get("running", 0) for sample in during) == 16
    assert all(len(sample["gpus"]) == 1 for sample in samples)
    assert run.report["stages"][1]["usage"]["peak_vram_bytes"] == 20 * GIB
    assert run.report["fingerprint"]["hardware"] == "1 x Fake L4"


def test_each_resource_limit_fails_for_its_own_reason(project, nvml):
    limits = {
        "max_vram": "19GiB",
        "max_ram": "1MB",
        "max_temp_storage": "1kB",
        "max_kv_cache": "1%",
        "max_preemptions": 0,
        "max_throttled": "10%",
        "min_computing": "50%",
        "max_memory_growth": "20MB",
    }
    script = {"temp_bytes": 5000, "leak_bytes": 2**21, "gpu_lines": {"1": "0 util 20\n0 events 32"}}
    stage = [{"records": 20, "batch_size": 4}]
    run = project.gate(
        engine_command=engine_on(nvml.install(), **script), gates=limits, stage=stage
    ).expect(1)
    lines = run.gate("resources")["message"].splitlines()
    assert sorted(line.split("gates.")[1].split()[0] for line in lines) == sorted(limits)
    assert not any("unavailable" in line for line in lines)


def test_this_machines_gpu_is_not_credited_to_a_remote_server(project, nvml, serve):
    nvml.install(used=GIB)
    settings = {"url": serve().url, "gates": {"max_vram": "24GiB"}}
    project.gate(**settings).expect(0)
    run = project.gate(server_is_local=False, **settings).expect(1, "Peak VRAM is unavailable")
    assert not any(sample["gpus"] for sample in read_jsonl(run.folder / "samples.jsonl"))


def test_a_card_that_is_closed_to_us_has_no_number_in_cuda(project, nvml):
    nvml.install(count=2).set(0, closed=1)
    info, _ = probe(project, CUDA_VISIBLE_DEVICES="0")
    assert [gpu["uuid"] for gpu in info["gpus"]] == ["GPU-001-fake"]
