"""Which GPUs a run samples, locks and credits, on a machine that it shares."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_batchgpu.engines.devices import planned_devices
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.machine.lock import GpuLock
from pytest_batchgpu.machine.nvml import Gpu
from pytest_batchgpu.settings.validate import validate
from tests.fakes.nvml import GIB
from tests.night.batches import batch
from tests.support import read_jsonl, server_command, stages

EIGHT = [Gpu(uuid=f"GPU-{n}", name="L4", memory_bytes=24 * GIB, index=n) for n in range(8)]
ONE = stages((20, 4))


@pytest.mark.parametrize(
    ("settings", "count", "certain"),
    [
        ({"engine": "vllm"}, 1, True),
        ({"engine": "vllm", "engine_args": {"tensor_parallel_size": 2}, "replicas": 3}, 6, True),
        (
            {
                "engine": "vllm-serve",
                "engine_args": {"tensor-parallel-size": 2, "pipeline-parallel-size": 2},
            },
            4,
            True,
        ),
        ({"engine_command": "sglang serve --tp 4 --port {port}"}, 4, False),
        ({"engine": "transformers", "engine_args": {"device": "cpu"}}, 0, True),
    ],
)
def test_the_gpus_follow_the_parallel_sizes(settings, count, certain):
    assert planned_devices(validate({"model": "m"} | settings), EIGHT) == (
        EIGHT[:count] or (),
        certain,
    )


def test_replicas_whose_parallelism_does_not_fit_are_refused():
    settings = {"engine": "vllm", "replicas": 3, "engine_args": {"pipeline_parallel_size": 4}}
    with pytest.raises(InputError, match="3 replicas with 4 GPUs each"):
        planned_devices(validate(settings), EIGHT)


def engine_on(nvml, device, utilization):
    lines = {"start": f"{device} used {20 * GIB}\n{device} util {utilization}"}
    lines["stop"] = f"{device} used 0\n{device} util 0"
    return server_command(gpu_script=nvml.script, gpu_lines=lines, delay=0.1)


@pytest.mark.parametrize(("own", "neighbour"), [(0, 5), (5, 0)])
@pytest.mark.parametrize(("utilization", "status"), [(0, 1), (90, 0)], ids=["idle", "busy"])
def test_a_busy_neighbour_is_not_credited(project, nvml, own, neighbour, utilization, status):
    nvml.install(count=8).set(neighbour, util=100, used=23 * GIB)
    command = engine_on(nvml, own, utilization)
    run = project.gate(engine_command=command, stage=ONE, gates={"min_computing": "80%"})
    usage = run.expect(status).report["stages"][0]["usage"]
    assert list(usage["utilization_by_gpu"]) == [f"GPU-00{own}-fake"]
    assert usage["peak_vram_bytes"] == 20 * GIB
    assert run.report["fingerprint"]["hardware"] == "1 x Fake L4"


def test_a_running_server_is_not_credited_with_a_neighbour_either(project, nvml, serve):
    nvml.install(count=8).set(5, util=100, used=23 * GIB)
    nvml.set(2, used=20 * GIB)
    settings = {"url": serve(delay=0.1).url, "stage": ONE, "gates": {"min_computing": "80%"}}
    project.gate(**settings).expect(1, "name those that are in CUDA_VISIBLE_DEVICES")
    nvml.set(2, util=90)
    project.gate(**settings, env={"CUDA_VISIBLE_DEVICES": "2"}).expect(0)


def test_a_run_waits_only_for_its_own_gpu(project, nvml):
    command = engine_on(nvml.install(count=2), 0, 90)
    for device, status in ((1, 0), (0, 1)):
        with (project.path / f"batchgpu-GPU-00{device}-fake.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            timeout = "1s" if status else "60s"
            run = project.gate(engine_command=command, stage=ONE, start_timeout=timeout)
        assert ("Another run still holds" in run.expect(status).output) == bool(status)


def test_the_gate_and_the_real_run_give_replicas_the_same_gpus(project, nvml):
    nvml.install(count=8)
    tell = 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER" >> devices; exec "$@" --tp 2'
    command = ["sh", "-c", tell, "sh", *server_command()]
    env = {"CUDA_VISIBLE_DEVICES": "7,6,1,2,3"}
    project.gate(engine_command=command, replicas=2, stage=ONE, env=env).expect(0)
    project.write("in.jsonl", batch(4))
    project.batchgpu(
        "run", "--config=pyproject.toml", "--input=in.jsonl", "--output=out.jsonl", env=env
    ).expect(0)
    told = sorted((project.path / "devices").read_text().splitlines())
    assert told == ["1,2 PCI_BUS_ID"] * 2 + ["7,6 PCI_BUS_ID"] * 2


def test_idle_time_counts_a_load_during_which_the_weights_are_on_the_card(project, nvml):
    lines = {"start": f"0 used {15 * GIB}", "1": "0 util 90", "stop": "0 used 0\n0 util 0"}
    script = {"gpu_script": nvml.install().script, "gpu_lines": lines, "start_delay": 1}
    command, study = server_command(**script), {"chunk_size": 10}
    run = project.gate("--gpu-reuse", engine_command=command, stage=ONE, study=study).expect(0)
    samples = read_jsonl(run.folder / "samples.jsonl")
    loading = {sample["holds_a_model"] for sample in samples if sample["phase"] == "loading"}
    assert loading == {False, True}
    reload = run.report["reuse"]["reload"]
    assert reload["idle_share"] * reload["wall_clock_s"] > 1.7


def test_a_lock_file_is_open_to_everyone_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHGPU_LOCK_DIR", str(tmp_path))
    first, second, umask = GpuLock("GPU-0"), GpuLock("GPU-0"), os.umask(0o077)
    try:
        assert first.try_to_take()
    finally:
        os.umask(umask)
    assert not second.try_to_take()
    first.release()
    assert second.try_to_take()
    second.release()
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o666]


AS_NOBODY = """
import os
from pytest_batchgpu.machine.lock import GpuLock
os.setuid(65534)
print(GpuLock("GPU-0").try_to_take())
"""


@pytest.mark.parametrize("mode", [0o666, 0o644], ids=["ours", "left by a strict umask"])
def test_a_second_account_can_take_the_first_ones_lock(monkeypatch, mode):
    become_root = [] if os.getuid() == 0 else ["sudo", "-n", "-E"]
    if become_root and not (shutil.which("sudo") and subprocess.call([*become_root, "true"]) == 0):
        pytest.skip("Only root can become another account.")

    def second_account_gets_it():
        return subprocess.check_output([*become_root, sys.executable, "-B", "-c", AS_NOBODY])

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("BATCHGPU_LOCK_DIR", folder)
        (first := GpuLock("GPU-0")).try_to_take()
        Path(folder, "batchgpu-GPU-0.lock").chmod(mode)
        assert second_account_gets_it() == b"False\n"
        first.release()
        assert second_account_gets_it() == b"True\n"


@pytest.mark.parametrize(("cuda", "refused"), [("13.0", True), ("12.8", False)])
def test_a_driver_too_old_for_the_wheel_is_named_before_the_start(project, nvml, cuda, refused):
    nvml.install(driver=550).absent()
    project.write("site/torch/__init__.py", "")
    project.write("site/torch/version.py", f"cuda = {cuda!r}")
    project.configure(engine="vllm", model="m", engine_python=sys.executable)
    env = {"PYTHONPATH": str(project.path / "site")}
    run = project.pytest("--gpu-stage=1", "--collect-only", env=env)
    if not refused:
        run.expect(0)
        return
    why = "built for CUDA 13, which needs NVIDIA driver 580 or newer, and this machine has 550.1"
    run.expect(4, why)
    project.write("in.jsonl", batch(4))
    assert (
        why
        in project.batchgpu(
            "run", "--config=pyproject.toml", "--input=in.jsonl", "--output=out.jsonl", env=env
        ).output
    )
