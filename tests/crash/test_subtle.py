"""Bugs that no stop at an idle moment shows, and right jobs that look like them."""

import itertools
import shlex

import pytest

from pytest_batchgpu.crash.file_tracing import can_trace
from pytest_batchgpu.crash.operations import kills_in
from pytest_batchgpu.crash.schedule import format_schedule, parse_schedule
from tests.crash.jobs import RIGHT, SUBTLE, gate, on_tickets, says
from tests.support import slow_except

pytestmark = pytest.mark.skipif(not can_trace(), reason="This machine does not allow ptrace.")
QUICK = {"schedules": 0}
BROKEN_BY = {
    "skips_other_errors": "429@after:1",
    "drops_refused_records": "400@after:1",
    "saves_a_cut_stream": "cut@after:1",
    "rewrites_in_place": "kill@truncate:output.jsonl..write:output.jsonl:3",
    "repairs_in_place": "kill@after:26,kill@truncate:output.jsonl..write:output.jsonl:1",
    "invents_answers": "none",
    "asks_for_summaries": "kill@after:27",
    "reduces_answers[code]": "probe@start",
    "reduces_answers[fields]": "probe@start",
}
SEARCHED = ["appends_then_checkpoints", "reduces_answers[label]"]


@pytest.mark.parametrize("name", BROKEN_BY)
def test_a_subtle_bug_gets_its_diagnosis_under_a_schedule_that_shows_it(project, name):
    env, diagnosis = SUBTLE[name]
    run = gate(project, name, env, schedule=BROKEN_BY[name])
    assert says(run.expect(1), diagnosis), run.gate("resume")["message"]


@pytest.mark.parametrize("name", slow_except(*SEARCHED, of=SUBTLE))
def test_the_search_finds_a_subtle_bug_and_the_printed_schedule_repeats_it(project, name):
    env, diagnosis = SUBTLE[name]
    run = gate(project, name, env, **QUICK if name == "asks_for_summaries" else {})
    assert says(run.expect(1), diagnosis), run.gate("resume")["message"]
    if "Repeat it" in (message := run.gate("resume")["message"]):
        schedule = shlex.split(message.splitlines()[-1])[-1].removeprefix("job.schedule=")
        gate(project, name, env, schedule=schedule).expect(1, f"job.schedule={schedule}")


@pytest.mark.parametrize("name", slow_except("good_sqlite", of=RIGHT))
def test_a_right_job_passes_everything_for_one_pass_of_the_engine(project, name):
    run = gate(project, name, RIGHT[name], schedules=10, time_budget="5m").expect(0)
    assert says(run, r"killed in \d+ gaps.*100.0% are right"), run.gate("resume")["message"]
    unproven, gaps = run.gate("resume")["unproven"], run.report["resume"]["1"]["gaps"]
    missed = gaps["found"] - gaps["hit"]
    assert [f"safe in {missed} of the" in claim for claim in unproven] == [True] * bool(missed)
    # Where processes race, an order that was seen may not recur. Most still have to be hit.
    assert missed <= (gaps["found"] // 2 if name == "good_processes" else 0)
    assert run.calls <= 3 + 30 + 30  # The warm-up, the stage, and the live trial.


@pytest.mark.parametrize("saves", ["code", "fields", "fallback"])
def test_answers_that_a_job_maps_are_traced_and_not_accused(project, saves):
    run = gate(project, "reduces_answers", {"SAVES": saves}, schedules=2)
    assert run.report["resume"]["1"]["traced"]
    assert not says(run, "another id")
    # Its fallback turns a third of the right labels into wrong ones.
    assert run.failed == ({("resume", 1)} if saves == "fallback" else set())


def test_labels_that_shift_only_after_a_resume_are_found(project):
    run = gate(project, "misfiles_after_a_resume", {}, records=60, **QUICK)
    assert says(run, "another id's answer"), run.gate("resume")["message"]


def test_answers_that_never_vary_cannot_be_traced(project):
    rows = [{"text": f"Ticket {3 * n}: help."} for n in range(30)]
    dataset = {"dataset": project.write("alike.jsonl", rows)}
    run = gate(project, "reduces_answers", {"SAVES": "label"}, settings=dataset, **QUICK)
    run.expect(0, "could not be traced", "job.answer_field")


def test_a_wrong_prompt_fails_without_gold_answers_too(project):
    data = on_tickets(project, 30, gold=False) | {"scorer": None, "scoring": None}
    run = gate(project, "asks_for_summaries", {}, settings=data, **QUICK)
    run.expect(1, "0 of the job's 30 answers have the stage's label")
    gate(project, "reduces_answers", {"SAVES": "label"}, settings=data, **QUICK).expect(0)


def test_an_output_that_cannot_be_read_is_called_that_and_a_reader_opens_it(project):
    unread = gate(project, "pickles", **QUICK).expect(1, "output cannot be read", "job.reader")
    assert not says(unread, "missing")
    project.write("mine.py", "import pickle\nread = lambda p: pickle.loads(p.read_bytes()).items()")
    gate(project, "pickles", reader="mine:read", **QUICK).expect(0)
    gate(project, "good_log", reader="mine:read", **QUICK).expect(1, "job.reader failed on it")
    gate(project, "pickles", reader="mine:absent").expect(4, "Cannot use job.reader")


def test_without_tracing_the_files_are_watched_and_the_rest_is_not_proven(project):
    run = gate(project, "good_shards", trace=False, schedules=10)
    run.expect(0, "its files were only watched")
    assert run.report["resume"]["1"]["gaps"]["hit"] > 0


def test_a_job_that_stops_at_a_refused_record_passes_and_is_told_what_that_costs(project):
    run = gate(project, "good_log", schedule="400@after:10").expect(0)
    assert says(run, "left 19 other records undone")


def test_names_that_vary_share_one_kill_and_every_kill_can_be_spelled():
    cycle = ["create:state/tmpab_cd{}", "write:state/a, b..c", "rename:output.jsonl/part-{}.csv"]
    names = ["start", *(name.format(n) for n in range(20) for name in cycle)]
    kills = kills_in(list(itertools.pairwise(names)))
    assert [format_schedule((kill,)) for kill in kills] == [
        "kill@create:state/*..write:state/a??b?.c:18",
        "kill@write:state/a??b?.c..rename:output.jsonl/*.csv:18",
        "kill@rename:output.jsonl/*.csv..create:state/*:18",
        "kill@start..create:state/*:1",
    ]
    assert parse_schedule(format_schedule(tuple(kills))) == tuple(kills)
