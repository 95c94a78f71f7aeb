"""A real Ray cluster of two nodes on loopback, with a real small model."""

import ipaddress

import psutil
import pytest

from tests.night.batches import batch
from tests.support import MODEL, is_running, server_command, stages, wait_until

pytestmark = pytest.mark.ray
LOCAL_AND_QUIET = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Despite its name, the first is what makes Ray bind to loopback on any system."""


@pytest.fixture
def cluster(project, monkeypatch):
    for name, value in LOCAL_AND_QUIET.items():
        monkeypatch.setenv(name, value)
    project.env |= LOCAL_AND_QUIET
    node = {
        "num_cpus": 1,
        "num_gpus": 0,
        "object_store_memory": 2**27,
        "node_ip_address": "127.0.0.1",
    }
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        cluster.add_node(include_dashboard=False, **node)
        cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


def engines_of_this_process():
    tree = psutil.Process().children(recursive=True)
    return [
        each
        for each in tree
        if is_running(each.pid)
        and each.cmdline()[1:2]
        and each.cmdline()[1].endswith("_worker.py")
        and "transformers" in each.cmdline()[1]
    ]


@pytest.mark.model
def test_stages_run_on_two_nodes_and_a_job_outlives_one(project, cluster):
    settings = {
        "ray_address": cluster.address,
        "replicas": 2,
        "gpus_per_replica": 0,
        "engine": "transformers",
        "model": MODEL,
        "max_tokens": 24,
    }
    run = project.gate(stage=stages((8, 2), (8, 4)), **settings).expect(0, "scaling efficiency")
    print(run.output)
    assert all(row["records"] for row in run.report["replicas"])
    assert run.report["stages"][1]["usage"]["peak_ram_bytes"] > 10**9
    assert len(list(run.folder.glob("engine-*.log"))) == 2

    requests = batch(24)
    for request in requests:
        request["body"] |= {"model": MODEL, "max_tokens": 8}
    project.write("in.jsonl", requests)
    files, output = ["--input=in.jsonl", "--output=out.jsonl"], project.path / "out.jsonl"
    job = project.start("batchgpu", "run", *files, "--config=pyproject.toml", "--batch-size=4")
    wait_until(lambda: job.poll() is not None or (output.exists() and output.stat().st_size), 300)
    engines = engines_of_this_process()
    assert len(engines) == 2
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    print(project.finish(job).expect(0, "was lost", "24 done").output)
    project.batchgpu("audit", *files).expect(0, "Clean: 24 records")
    wait_until(lambda: not any(is_running(engine.pid) for engine in engines))


@pytest.mark.slow
def test_a_cluster_without_the_gpus_is_an_error_and_not_a_wait(project, cluster):
    settings = {"engine_command": server_command(), "replicas": 2}
    project.gate(ray_address=cluster.address, **settings).expect(4, "2 nodes have 0 GPUs")
    project.gate(ray_address="127.0.0.1:1", **settings).expect(1, "Cannot join the Ray cluster")
    listening = [
        connection.laddr.ip.removeprefix("::ffff:")
        for process in psutil.Process().children(recursive=True)
        if is_running(process.pid)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert all(ipaddress.ip_address(address).is_loopback for address in listening), listening
