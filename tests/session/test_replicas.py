"""Several engines behind one run."""

import pytest

from tests.night.batches import assert_each_answered_once, batch
from tests.support import server_command, stages, wait_until

PLAN = {"stage": stages((120, 12))}


def test_each_replica_gets_its_own_gpus_and_its_own_row(project, nvml):
    nvml.install(count=4, util=10).set(3, util=90)
    command = [
        "sh",
        "-c",
        'echo "$CUDA_VISIBLE_DEVICES" >> devices; exec "$@"',
        "sh",
        *server_command(delay=0.2),
    ]
    window = {"duration": "1h", "records": 10_000}
    settings = {"engine_command": command, "gpus_per_replica": 2, "window": window, **PLAN}
    run = project.gate(replicas=2, **settings).expect(0, "scaling efficiency is")
    assert sorted((project.path / "devices").read_text().split()) == ["0,1", "2,3"]
    rows = run.report["replicas"]
    assert [row["utilization"] for row in rows] == pytest.approx([0.1, 0.9])
    assert sum(row["records"] for row in rows) == 120
    assert run.gate("batch_size")["observed"] == 12
    alone = {r["id"]: r["latency_s"] for r in run.records if r["step"] == "one_replica"}
    pooled = [r["latency_s"] for r in run.records if r["step"] == "main" and r["id"] in alone]
    assert run.report["scaling_efficiency"] == pytest.approx(sum(alone.values()) / sum(pooled))

    two = run.report["window"]["spent_s"]["records"]
    eight = project.batchgpu("report", "run", "--set=window.replicas=8").expect(0, "extrapolated")
    assert two / 4.01 < eight.report["window"]["spent_s"]["records"] < two
    project.gate(replicas=3, **settings).expect(4, "more than the 4 visible GPUs")


def test_a_wrong_replica_is_named_though_the_totals_pass(project, serve):
    urls = [serve().url, serve(wrong_share=0.6).url, serve().url]
    run = project.gate(url=urls, **PLAN).expect(1, f"Replica 2 ({urls[1]}) is wrong")
    assert run.failed == {("replicas", 1)}


def test_a_slow_replica_is_named_and_fails_above_a_limit(project, serve):
    urls = [serve(delay=0.1).url, serve(delay=0.5).url]
    project.gate(url=urls, **PLAN).expect(0, f"Replica 2 ({urls[1]}) is slow")
    project.batchgpu("report", "run", "--set=gates.max_replica_slowdown=2").expect(
        1, "slowdown of replica 2"
    )


def test_a_gated_stage_reports_a_lost_replica(project):
    first_to_start_dies = (
        'if mkdir lock; then exec "$1" "$2" "$3" "$5"; else exec "$1" "$2" "$3" "$4"; fi'
    )
    command = ["sh", "-c", first_to_start_dies, "sh", *server_command(), '{"die_after": 20}']
    project.gate(engine_command=command, replicas=2, **PLAN).expect(
        1, "(CPU) was lost", "out of memory"
    )


def test_a_job_sends_a_lost_replicas_records_elsewhere(project, serve):
    doomed, healthy = serve(stall_after=20), serve()
    project.write("in.jsonl", batch(200))
    urls = [f"--url={server.url}" for server in (doomed, healthy)]
    job = project.start(
        "batchgpu", "run", "--input=in.jsonl", "--output=out.jsonl", "--batch-size=8", *urls
    )
    wait_until(lambda: doomed.stats["count"] > 22)
    doomed.process.kill()
    project.finish(job).expect(0, "200 done")
    assert_each_answered_once(project.path / "out.jsonl", 200)
