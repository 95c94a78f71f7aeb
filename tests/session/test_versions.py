"""Baselines, and the commands that work on saved runs."""

import json
import shutil
import sys

import pytest

from tests.support import ROOT, Project, stages

WHOLE_SET = {"stage": stages((1319, 256))}
NO_TIMING = {"max_throughput_drop": 1, "max_latency_rise": 1000}
"""A busy test machine must not decide a test of accuracy."""


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("llama-3.1-8b-good", "llama-3.1-8b-regressed", 1),
        pytest.param("llama-3.1-8b-regressed", "llama-3.1-8b-good", 0, marks=pytest.mark.slow),
        ("llama-3.1-405b-host-a", "llama-3.1-405b-host-b", 0),
        pytest.param("llama-3.1-405b-host-b", "llama-3.1-405b-host-a", 0, marks=pytest.mark.slow),
    ],
)
def test_real_pairs_of_runs(project, replay, old, new, status):
    limits = {"gates": NO_TIMING | {"max_p99": "1m"}}
    before, after = (replay(name, delay=0.5)[1] | WHOLE_SET | limits for name in (old, new))
    project.gate(out="old", baseline="", **before).expect(0)
    committed = shutil.copy(project.path / "old" / "baseline.json", project.path)
    run = project.gate(baseline=committed, **after).expect(status)
    assert run.failed == ({("baseline", 1)} if status else set())
    assert (project.path / "baseline.json").stat().st_size < 5000
    compared = project.batchgpu("compare", "old", "run").expect(status)
    assert ("on the same 1,319 records" in compared.output) == bool(status)


def test_a_trend_names_the_first_run_that_regressed_and_what_changed(project, serve):
    for name, wrong in (("v1", 0.3), ("v2", 0.0), ("v3", 0.3), ("v4", 0.6)):
        server = serve(wrong_share=wrong, models=[name])
        project.gate(
            out=name, baseline="", url=server.url, stage=stages((200, 50)), gates=NO_TIMING
        ).expect(0)
    project.batchgpu("compare", "v1", "v2").expect(0, "model: v1 -> v2")
    run = project.batchgpu("compare", "v1", "v2", "v3", "v4")
    run.expect(1, "The first run that regressed is v3")
    assert run.output.count("regressed\n") == 2


def test_a_drop_that_almost_fails_is_shown_and_not_proven(project, serve):
    data = project.write("d.jsonl", [{"question": f"What is {n}?", "answer": 7} for n in range(40)])

    def answers(right):
        outputs = [{"index": n, "output": "7" if n < right else "8"} for n in range(40)]
        return serve(replay=[str(data), str(project.write(f"{right}.jsonl", outputs))]).url

    settings = {"dataset": "d.jsonl", "stage": stages((40, 8)), "gates": NO_TIMING}
    project.gate(out="old", baseline="", url=answers(40), **settings).expect(0)
    same = project.gate(baseline="old", url=answers(40), **settings)
    same.expect(0, "Accuracy went from 100.0% to 100.0% since the baseline")
    doubt = "noise, which seldom does it: Accuracy fell from 100.0% to 92.5% since the baseline"
    assert "seldom" not in same.output
    project.gate(baseline="old", url=answers(37), **settings).expect(0, doubt)
    project.batchgpu("compare", "old", "run").expect(0, doubt)


@pytest.mark.parametrize(("lost", "status"), [(3, 0), (4, 1)])
def test_a_baseline_and_compare_draw_the_same_line(project, serve, lost, status):
    """The plan's later stages, which did not run, must not make the one more lenient."""
    data = project.write("d.jsonl", [{"question": f"What is {n}?", "answer": 7} for n in range(40)])

    def first_stage(wrong, **settings):
        outputs = [{"index": n, "output": "8" if n < wrong else "7"} for n in range(40)]
        url = serve(replay=[str(data), str(project.write(f"{wrong}.jsonl", outputs))]).url
        plan = stages((40, 8), (40, 16), (40, 32), rehearse=True)
        return project.gate("--gpu-stage=1", url=url, dataset=data, stage=plan, **settings)

    first_stage(0, out="old").expect(0)
    assert first_stage(lost, baseline="old", gates=NO_TIMING).expect(status).failed <= {
        ("baseline", 1)
    }
    project.batchgpu("compare", "old", "run").expect(status)


def test_a_slower_engine_fails_against_its_baseline(project, serve):
    project.gate(out="old", url=serve(delay=0.02).url).expect(0)
    project.gate(url=serve(delay=1).url, baseline="old").expect(
        1, "Throughput went from", "Accuracy went from 100.0% to 100.0%"
    )


def test_what_makes_pairing_meaningless_is_refused_by_name(project, serve):
    url = serve().url
    project.gate(out="old", url=url).expect(0)
    project.gate(url=url, baseline="old", seed=1).expect(4, "other questions")
    project.gate(url=url, baseline="old", stage=stages((8, 8))).expect(4, "no stage in common")
    project.gate(url=url, baseline="old", out="old").expect(4, "holds this run's baseline")
    project.gate("-k", "stage1", url=url).expect(0)
    project.batchgpu("compare", "old", "run").expect(4, "partial run")
    project.batchgpu("compare", "old", "nowhere").expect(4, "not a baseline")


def test_a_run_that_stopped_early_does_not_pass_for_having_less_to_compare(project, serve):
    project.gate(out="old", url=serve().url, gates=NO_TIMING).expect(4, "there is no baseline")
    project.gate("--gpu-baseline=", out="old", url=serve().url, gates=NO_TIMING).expect(0)
    project.gate("--gpu-baseline=", url=serve().url, gates=NO_TIMING | {"max_p99": "1ms"}).expect(1)
    project.batchgpu("compare", "old", "run").expect(1, "failed before it reached this stage")


def test_a_saved_run_is_judged_again_without_an_engine(project, serve):
    server = serve(wrong_share=0.3)
    original = project.gate(url=server.url).expect(0).report
    server.process.kill()
    strict = project.batchgpu("report", "run", "--set", "gates.min_accuracy=0.99").expect(
        1, "FAIL accuracy"
    )
    assert strict.report["overrides"] == ["gates.min_accuracy=0.99"]
    assert project.batchgpu("report", "run").expect(0).report == original
    project.batchgpu("report", "run", "--set", "max_tokens=5").expect(4, "takes a new run")
    project.batchgpu("report", ".").expect(4, "not a run folder")

    records = project.path / "run" / "records.jsonl"
    records.write_bytes(records.read_bytes()[:-30])
    project.batchgpu("report", "run").expect(1, "1 missing")
    saved = json.loads((project.path / "run" / "run.json").read_text())
    project.write("run/run.json", json.dumps(saved | {"format": 99}))
    project.batchgpu("report", "run").expect(4, "Upgrade")


def test_proposed_limits_pass_the_same_engine_and_fail_a_worse_one(project, serve):
    project.gate(
        out="old", url=serve(wrong_share=0.1, delay=0.3).url, stage=stages((200, 100))
    ).expect(0)
    project.batchgpu("init", "old").expect(0, "Wrote batchgpu.toml", "ignores [tool.batchgpu]")
    project.batchgpu("init", "old").expect(4, "exists")
    command = ["--gpu-stage=1", "--gpu-config=batchgpu.toml"]
    project.pytest(*command).expect(0)
    project.pytest(*command, f"--gpu-url={serve(wrong_share=0.4).url}").expect(1, "below the floor")


def test_starting_settings_are_valid(project):
    project.batchgpu("init").expect(0)
    options = ["--gpu-url=http://127.0.0.1:1", "--gpu-dataset=practice", "--collect-only"]
    project.pytest("--gpu-stage=4", "--gpu-config=batchgpu.toml", *options).expect(
        0, "1319 records"
    )


@pytest.mark.parametrize(("answer", "status"), [('{"label": "a"}', 0), ("a label", 1)])
def test_without_gold_answers_the_format_is_gated(project, serve, answer, status):
    project.write("d.csv", "text\n" + "".join(f"ticket {n}\n" for n in range(40)))
    run = project.gate(url=serve(answer=answer).url, dataset="d.csv", scorer="json").expect(status)
    assert "no gold answers" in run.gate("accuracy")["message"]
    assert run.failed == ({("truncation", 1)} if status else set())


def test_a_baseline_that_lost_records_is_refused_and_not_taken_as_worse(project, serve):
    project.gate(out="old", url=serve().url).expect(0)
    records = project.path / "old" / "records.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:10]))
    project.gate(url=serve(wrong_share=0.5).url, baseline="old").expect(4, "records.jsonl")


def test_the_latest_run_as_a_baseline_shows_its_own_answers(project, serve):
    project.configure(url=serve().url)
    project.pytest("--gpu-stage=1").expect(0)
    options = ["--gpu-baseline=.batchgpu/latest", f"--gpu-url={serve(answer='#### 999').url}"]
    run = project.pytest("--gpu-stage=1", *options, out=".batchgpu/latest").expect(1)
    assert "so there are" in (run.folder / "report.html").read_text()


def test_judging_again_leaves_a_committed_baseline_alone(project, serve):
    baseline = project.gate(url=serve().url).expect(0).folder / "baseline.json"
    committed = baseline.read_bytes()
    project.batchgpu("report", "run", "--set=gates.max_p99=1h").expect(0)
    assert baseline.read_bytes() == committed


def test_proposed_settings_pass_a_rehearsal_in_another_checkout(project, serve, tmp_path):
    rows = [{"question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(16)]
    project.write("data/sums.jsonl", rows)
    shutil.copy(ROOT / "docs" / "examples" / "nightly.py", project.path)
    command = [sys.executable, "nightly.py", "--in={input}", "--out={output}", "--base-url={url}"]
    project.gate(
        url=serve(per_char=0.0002, delay=0.2).url,  # Long inputs take several times as long.
        dataset="data/sums.jsonl",
        stage=stages((16, 8), rehearse=True),
        job={"command": command, "schedule": "kill@start"},
    ).expect(0)
    (project.path / "ci").mkdir()
    project.batchgpu("init", "run", "--output=ci/gate.toml").expect(0, "--gpu-stage=1")
    assert str(project.path) not in (project.path / "ci" / "gate.toml").read_text()
    runner = Project(project.path.rename(tmp_path / "runner"))
    runner.pytest(
        "--gpu-stage=1", "--gpu-config=ci/gate.toml", "--gpu-set=gates.min_correct_per_s=0.1"
    ).expect(0)


def test_a_tilde_in_an_option_is_the_home_folder(project, serve):
    home = {"HOME": str(project.path / "home")}
    project.gate(out="~/old", url=serve().url, env=home).expect(0)
    run = project.gate("--gpu-baseline=~/old", url=serve().url, gates=NO_TIMING, env=home)
    assert run.expect(0).gate("baseline")["samples"] == 20


def test_a_new_batch_size_does_not_hide_a_drop_in_accuracy(project, serve):
    project.gate(
        out="old", baseline="", url=serve().url, gates=NO_TIMING, stage=stages((4, 4), (80, 16))
    ).expect(0)
    settings = {"baseline": "old", "gates": NO_TIMING, "stage": stages((4, 4), (80, 20))}
    project.gate(url=serve().url, **settings).expect(0, "at batch 16, not 20")
    assert project.gate(url=serve(wrong_share=0.3).url, **settings).expect(1).failed == {
        ("baseline", 2)
    }
    project.batchgpu("compare", "old", "run").expect(1, "Accuracy fell")


def test_a_run_that_failed_early_is_no_baseline_for_the_stages_it_missed(project, serve):
    url = serve().url
    project.gate(out="old", url=url, gates={"max_p99": "1ms"}).expect(1)
    project.gate("--gpu-stage=1", url=url, baseline="old", gates=NO_TIMING).expect(0)
    project.batchgpu("compare", "old", "run").expect(0)
    project.gate(url=url, baseline="old").expect(4, "failed at stage 1")
    project.gate(url=url).expect(0)
    project.batchgpu("compare", "old", "run").expect(4, "failed at stage 1")
