"""batchgpu tune, on servers whose speed and answers are known."""

import json
import signal
import tomllib

import pytest

from tests.crash.jobs import command
from tests.support import is_running, pids_in, read_jsonl, server_command, stages, wait_until

PLAN = stages((20, 4), (60, 8))
SLOW, FAST = {"delay": 0.1}, {"delay": 0.04}


def tune(project, *candidates, arguments=(), **settings):
    usual = {"stage": PLAN, "tune": {"max_batch_size": 8}, "candidate": list(candidates)}
    project.configure(**usual | settings)
    run = project.batchgpu("tune", "--config=pyproject.toml", "--out=out", *arguments, out="out")
    if (run.folder / "tune.json").exists():
        run.result = json.loads((run.folder / "tune.json").read_text())
        run.rows = {row["name"]: row for row in run.result["candidates"]}
        run.verdicts = {name: row["verdict"] for name, row in run.rows.items()}
    return run


def engine(name=None, **script):
    named = {"name": name} if name else {}
    return named | {"engine_command": server_command(pid_file="pids", **script)}


def loads(project):
    return len(pids_in(project.path / "pids"))


def summaries(project):
    rows = [{"text": f"Note {n}: the {n}th parcel went to depot {7 * n}."} for n in range(60)]
    return {"dataset": project.write("notes.jsonl", rows)}


def test_the_fastest_candidate_whose_answers_hold_wins_for_one_load_each_and_one_more(project):
    run = tune(
        project,
        engine("careless", delay=0.02, wrong_share=0.3),
        engine("<b>quick</b>", **FAST),
        engine("sluggish", delay=0.2),
        window={"duration": "1h", "records": 400, "price_per_hour": 2},
        **engine(**SLOW),
    ).expect(0, "Accuracy fell", "dropped before its gates", "p95 finish", "cost", "Not proven:")
    assert [*run.verdicts.values()] == ["pass", "fail", "pass", "dropped"]
    assert run.result["recommended"] == "<b>quick</b>"
    assert "ended early" in run.rows["careless"]["findings"][0]
    steps = {(r["stage"], r["step"]) for r in read_jsonl(run.folder / "careless" / "records.jsonl")}
    assert steps == {(0, "soak"), (1, "main"), (2, "main")}
    assert loads(project) == 5
    for page in ("report.html", "summary.md"):
        assert "<b>quick" not in (run.folder / page).read_text()

    project.batchgpu("report", "out/-b-quick-b-").expect(0, "PASS")
    project.pytest("--gpu-stage=2", "--gpu-config=out/best.toml").expect(0)
    project.write("in.jsonl", [{"question": f"Ada has {n} pens and buys 2"} for n in range(20)])
    files = ["--input=in.jsonl", "--output=night.csv"]
    project.batchgpu("run", "--config=out/best.toml", *files).expect(0)
    best = tomllib.loads((run.folder / "best.toml").read_text())
    assert best["engine_command"] == engine(**FAST)["engine_command"]


@pytest.mark.slow
def test_a_window_gets_the_longest_real_prompts_and_the_users_job_in_every_screening(
    project, serve
):
    """The reference is too slow for its first stage, which is a reason to tune."""
    rows = [{"question": f"Ada has {n} pens and buys 2"} for n in range(3000)]
    rows[7]["question"] += " Well?" * 300
    window = {"duration": "1h", "input": project.write("in.jsonl", rows), "soak_budget": "1s"}
    job = {"command": command("good_log"), "schedule": "kill@after:5", "records": 10}
    run = tune(
        project,
        {"name": "quick", "url": serve(delay=0.005).url},
        url=serve(delay=0.6).url,
        stage=stages((4, 4), (16, 8), rehearse=True),
        gates={"max_p50": "0.5s"},
        window=window,
        job=job,
    )
    assert run.expect(0).verdicts == {"reference": "fail", "quick": "pass"}


def test_it_proposes_a_batch_size_and_judges_the_stages_at_it(project, serve):
    run = tune(project, url=serve(slots=32, **SLOW).url, tune={}).expect(0, "Proposed batch-32")
    assert run.result["recommended"] == "batch-32"
    best = tomllib.loads((run.folder / "best.toml").read_text())
    assert [stage["batch_size"] for stage in best["stage"]] == [4, 32]


@pytest.mark.slow
def test_a_candidate_is_judged_at_its_own_best_batch_size(project, serve):
    roomy = {"name": "roomy", "url": serve(slots=16, **SLOW).url}
    run = tune(project, roomy, url=serve(slots=8, **SLOW).url, tune={}).expect(0, "at batch 16")
    report = json.loads((run.folder / "roomy" / "report.json").read_text())
    assert [stage["batch_size"] for stage in report["stages"]] == [4, 16]


def test_when_nothing_is_likely_to_help_it_says_so_after_one_load(project):
    """Its answers are slow, so that the batch stays full even if the harness is short of CPU."""
    run = tune(project, **engine(slots=8, delay=0.4), stage=stages((16, 8)), tune={})
    run.expect(0, "No setting is likely to help")
    assert loads(project) == 1
    saved = json.loads((project.path / "out" / "reference" / "run.json").read_text())
    paces = [(pace["batch_size"], pace["limited_by"]) for pace in saved["tuning"]["paces"]]
    assert paces == [(8, None), (16, "max_num_seqs"), (4, None)]
    swept = {
        r["lap"] // 10**6
        for r in read_jsonl(project.path / "out/reference/records.jsonl")
        if not r["stage"]
    }
    assert len(swept) == 2, "a probe of tiny prompts shows the cap, so 16 is not timed"


@pytest.mark.parametrize("above", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_wrong_tokens_are_rejected_without_gold_also_at_every_batch_size(project, above):
    faulty = engine("faulty", scores=True, slips=[above, 0.3], **FAST)
    run = tune(project, faulty, **engine(scores=True, **SLOW), **summaries(project))
    run.expect(0, "These answers are corrupt")
    assert (run.verdicts["faulty"], run.result["recommended"]) == ("fail", None)
    assert "ccuracy" not in run.output


@pytest.mark.slow
def test_a_candidate_that_spoils_only_the_real_input_is_rejected(project):
    rows = [{"question": f"Invoice {n}: Ada has {n} pens and buys 2"} for n in range(300)]
    window = {"duration": "1h", "input": project.write("in.jsonl", rows)}
    run = tune(
        project, engine("odd", junk_containing="Invoice", **FAST), window=window, **engine(**SLOW)
    )
    assert run.expect(0, "on window.input").verdicts["odd"] == "fail"


@pytest.mark.parametrize(
    ("usual", "change", "setting"),
    [
        ({"scores": True}, {"doubts": "aeiou"}, "max_divergence"),
        pytest.param({}, {"rewords": 0.5}, "max_changed", marks=pytest.mark.slow),
    ],
)
def test_a_change_with_no_loss_is_recommended_only_if_the_advised_setting_allows_it(
    project, usual, change, setting
):
    search = engine("other", **usual, **change, **FAST)
    run = tune(project, search, **engine(**usual, **SLOW)).expect(0, "with no loss seen")
    assert (run.verdicts["other"], run.result["recommended"]) == ("changed", None)
    advice = run.output.split("To allow that, set ")[1].splitlines()[0].removesuffix(".")
    assert advice.startswith(f"tune.{setting} = ")
    again = tune(project, search, arguments=["--set", advice], **engine(**usual, **SLOW))
    assert again.expect(0, "keeping the run").result["recommended"] == "other"
    assert loads(project) == 3


def test_an_engine_that_cannot_start_or_dies_is_a_row_with_its_cause(project):
    no_memory = ["sh", "-c", "echo OutOfMemoryError: CUDA is full; exit 1", "{port}"]
    candidates = [{"name": "huge", "engine_command": no_memory}, engine("frail", die_after=30)]
    run = tune(project, *candidates, engine("quick", **FAST), **engine(**SLOW))
    run.expect(0, "CUDA is full", "frail: At batch 8")
    assert [*run.verdicts.values()] == ["pass", "fail", "fail", "pass"]


def test_a_stopped_search_leaves_no_engine_and_resumes_and_a_changed_candidate_runs_again(project):
    hangs = ["sh", "-c", "echo $$ > waiting; exec sleep 600", "{port}"]
    candidates = [engine("same", **SLOW), {"name": "last", "engine_command": hangs}]
    project.configure(
        stage=PLAN, tune={"max_batch_size": 8}, candidate=candidates, **engine(**SLOW)
    )
    process = project.start("batchgpu", "tune", "--out=out")
    [waiting] = wait_until(lambda: pids_in(project.path / "waiting"))
    process.send_signal(signal.SIGTERM)
    project.finish(process).expect(130)
    assert not is_running(waiting)

    run = tune(project, candidates[0], engine("last", **FAST), **engine(**SLOW)).expect(0)
    assert (run.result["recommended"], loads(project)) == ("last", 4)


@pytest.mark.slow
def test_the_time_budget_ends_a_run_and_leaves_the_rest_untried(project):
    tune(project, **engine(**SLOW)).expect(0)
    candidates = [engine("late", start_delay=600), engine("quick", **FAST)]
    run = tune(project, *candidates, time_budget="10s", **engine(**SLOW))
    run.expect(0, "time_budget ran out", "2 did not fit in time_budget")
    assert [*run.verdicts.values()] == ["pass", "not tried", "not tried"]


def test_no_file_of_a_search_holds_a_candidates_secret(project, serve):
    url = serve(**FAST).url.replace("://", "://me:hunter2secret@")
    prompt = {"template": "***Solve*** {question}"}
    run = tune(project, {"name": "keyed", "url": url}, url=serve(**SLOW).url, prompt=prompt)
    assert run.expect(0).result["recommended"] == "keyed"
    files = [file for file in run.folder.rglob("*") if file.is_file()]
    assert [file for file in files if b"hunter2secret" in file.read_bytes()] == []
    assert tomllib.loads((run.folder / "best.toml").read_text())["prompt"] == prompt


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        ({"name": "b", "batchsize": 4}, "Did you mean batch_size?"),
        ({"name": "b", "max_tokens": 4}, "no setting candidate.2.max_tokens"),
        ({"batch_size": 4}, "name"),
        ({"name": "b", "batch_size": 0}, "candidate.2.batch_size"),
        ({"name": "b", "batch_size": 100}, "In the candidate b: Stage 2 asks for 100 records"),
        ({"name": "b", "engine": "vlm"}, "Did you mean vllm?"),
        ({"name": "b", "url": "localhost"}, "In the candidate b: The setting url is wrong"),
        ({"name": "b", "engine_args": {"dtype": "half"}}, "engine_args cannot reach"),
        ({"name": "A"}, "Give it another name"),
        ({"name": "reference"}, "Give it another name"),
    ],
)
def test_a_wrong_candidate_is_refused_before_any_engine_starts(project, candidate, cause):
    tune(project, {"name": "a"}, candidate, **engine(), **summaries(project)).expect(4, cause)
    assert loads(project) == 0


def test_a_stage_above_the_largest_batch_size_allowed_is_refused(project):
    tune(project, **engine(), tune={"max_batch_size": 4}).expect(4, "stage 2 runs at batch 8")


def test_an_out_folder_behind_a_symlink_finds_the_dataset(project, tmp_path_factory):
    (project.path / "out").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    assert tune(project, **engine(**SLOW), **summaries(project)).verdicts == {"reference": "pass"}


def test_a_folder_with_other_files_is_left_alone(project):
    project.write("out/best.toml", "mine")
    tune(project, **engine()).expect(4, "not a search's")
    assert (project.path / "out" / "best.toml").read_text() == "mine"


def test_a_failed_window_points_here_only_if_a_setting_limits_the_engine(project, serve):
    settings = {"stage": stages((60, 16)), "window": {"duration": "1s", "records": 100_000}}
    project.gate(url=serve(cache_tokens=150, **SLOW).url, **settings).expect(1, "batchgpu tune")
    assert "batchgpu tune" not in project.gate(url=serve(**SLOW).url, **settings).expect(1).output
