"""The main job, end to end."""

import functools
import os
import pty
import xml.etree.ElementTree as ElementTree

import pytest

from tests.support import read_jsonl, server_command, slow_except, stages


@pytest.fixture(params=slow_except("generated", of=["generated", "GSM8K"]))
def default_plan(request, serve):
    """Starts a server that gets about 84% right, and returns it with the settings to use it."""

    def on_generated_questions(**script):
        server = serve(wrong_share=0.16, **script)
        return server, {"url": server.url, "dataset": "practice", "stage": None}

    if request.param == "generated":
        return on_generated_questions
    return functools.partial(request.getfixturevalue("replay"), "llama-3.1-8b-good")


def test_the_default_plan_passes(project, default_plan):
    server, settings = default_plan(delay_above=[64, 1.5])
    run = project.gate("--gpu-set=job.schedules=1", **settings).expect(0, "batchgpu: PASS")

    shapes = [(s["stage"], s["records"], s["batch_size"]) for s in run.report["stages"]]
    assert shapes == [(1, 50, 10), (2, 500, 50), (3, 500, 256), (4, 1319, 256)]
    assert server.stats["peak"] == 256
    assert run.gate("batch_size", 3)["verdict"] == "pass"
    assert run.gate("accuracy", 4)["observed"] == pytest.approx(0.84, abs=0.02)
    assert run.gate("accuracy_drop", 4)["samples"] == 1319
    assert run.gate("resume", 3)["verdict"] == "pass"
    assert run.report["largest_batch_size"] == 256
    assert run.report["resume"]["3"]["from_the_stage"] == 450
    whole_replies = [request for request in server.stats["requests"] if not request.get("stream")]
    assert len(whole_replies) == 50


def test_answers_mixed_up_only_in_large_batches_fail_stage_3(project, default_plan):
    _, settings = default_plan(delay=0.15, mix_above=64)
    run = project.gate("--gpu-set=job.schedules=0", **settings)
    run.expect(1, "Accuracy fell from", "Stage 2 (batch 50) is the largest that passed")

    assert ("accuracy_drop", 3) in run.failed
    assert {stage for _, stage in run.failed} == {3}
    assert run.gate("accuracy", 4)["message"] == "Stage 3 failed."
    assert [stage["stage"] for stage in run.report["stages"]] == [1, 2, 3]


def test_a_pass_saves_its_evidence_and_says_what_it_did_not_prove(project, serve):
    server = serve()
    run = project.gate("--junitxml=junit.xml", url=server.origin).expect(0, "Not proven:")

    report = run.report
    assert (report["format"], report["verdict"]) == (1, "pass")
    assert report["stages"][1]["correct"] == 40
    assert report["stages"][1]["output_tokens_per_s"] > 0
    assert 0 < report["stages"][1]["ttft_s"]["p50"] <= report["stages"][1]["latency_s"]["p99"]
    assert [claim for claim in run.report["unproven"] if not claim.startswith("That ")] == []
    for claim in ("accuracy floor", "window", "own job"):
        assert any(claim in line for line in report["unproven"])
    main = [
        [r["id"] for r in run.records if (r["stage"], r["step"]) == (n, "main")] for n in (1, 2)
    ]
    assert set(main[0]) < set(main[1])
    assert {sample["phase"] for sample in read_jsonl(run.folder / "samples.jsonl")} >= {
        "warming",
        "computing",
    }
    assert "PASS" in (run.folder / "summary.md").read_text()
    cases = ElementTree.parse(project.path / "junit.xml").findall(".//testcase")
    assert len(cases) == len(report["gates"])


def test_no_step_profits_from_an_earlier_steps_cache(project, serve):
    server = serve()
    run = project.gate(url=server.url).expect(0)
    assert server.stats["cache_hits"] == 1  # The trial of token scores repeats the warm-up.
    assert not any("prefix cache" in claim for claim in run.report["unproven"])


def test_a_server_without_figures_or_a_cache_reset_is_called_unverified(project, serve):
    run = project.gate(url=serve(like_vllm=False).url).expect(0, "prefix cache could not be reset")
    assert run.gate("batch_size", 2)["verdict"] == "skip"
    assert any("unverified" in claim for claim in run.report["unproven"])


def test_one_engine_load_serves_the_whole_ramp(project):
    pids = project.path / "pids"
    run = project.gate(engine_command=server_command(pid_file=pids, temp_bytes=2**20)).expect(0)
    assert len(pids.read_text().split()) == 1
    usage = run.report["stages"][1]["usage"]
    assert usage["peak_ram_bytes"] > 10 * 2**20
    assert usage["peak_temp_bytes"] == 2**20
    assert usage["peak_vram_bytes"] is None
    assert (run.folder / "engine-1.log").read_text()


@pytest.mark.parametrize(("feed", "overlaps"), [("waves", False), ("continuous", True)])
def test_only_waves_wait_for_the_whole_batch(project, serve, feed, overlaps):
    run = project.gate(
        "--gpu-set=gates.max_p99=1m", url=serve(slow_every=5).url, feed=feed, stage=stages((6, 3))
    ).expect(0)
    by_start = sorted(run.records, key=lambda record: record["started_s"])
    assert (by_start[3]["started_s"] < max(r["ended_s"] for r in by_start[:3])) == overlaps


def test_a_stage_paced_by_arrivals_counts_the_wait_for_a_free_slot(project, serve):
    stage = [{"records": 10, "batch_size": 1, "arrival_rate": 1000}]
    run = project.gate(url=serve(delay=0.05).url, stage=stage).expect(0, "arrival rate")
    assert run.report["stages"][0]["latency_s"]["p99"] > 0.4


def test_a_small_dataset_caps_the_default_stages(project, serve):
    rows = [{"question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(30)]
    project.write("few.jsonl", rows)
    run = project.gate("--gpu-stage=2", url=serve().url, dataset="few.jsonl", stage=None).expect(0)
    assert [(s["records"], s["batch_size"]) for s in run.report["stages"]] == [(30, 10), (30, 30)]
    assert any("capped stage 2" in claim for claim in run.report["unproven"])


def test_the_floor_is_exact_once_a_small_dataset_is_used_up(project, serve):
    rows = [
        {"question": f"Ada has {n} pens and buys 2", "answer": n + 2 if n < 162 else -1}
        for n in range(200)
    ]
    settings = {"dataset": project.write("few.jsonl", rows), "gates": {"min_accuracy": 0.85}}
    run = project.gate("--gpu-stage=3", url=serve().url, stage=None, **settings)
    assert run.expect(1, "Accuracy is 8", "batchgpu: INCONCLUSIVE").failed == {("accuracy", 2)}


def test_a_terminal_gets_one_live_progress_line(project, serve):
    project.configure(url=serve(delay=0.2).url, stage=stages((12, 2)))
    ours, theirs = pty.openpty()
    process = project.start("pytest", "--gpu-stage=1", stdout=theirs)
    os.close(theirs)
    seen = b""
    with open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
        while b"largest that passed" not in seen:
            seen += terminal.read(4096)
        assert process.wait() == 0  # While the terminal is open, or its last write would fail.
    assert seen.count(b"\rstage 1 main, batch 2: ") > 1
    assert b" left" in seen
    assert (project.path / ".batchgpu" / "latest" / "report.json").exists()
