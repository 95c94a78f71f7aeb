"""The resume gate on jobs that we did not write: each bug gets its own diagnosis."""

import re

import pytest

from tests.crash.jobs import command
from tests.support import server_command, slow_except, stages

BUGGY = {
    "appends_from_the_top": ("kill@after:1", "duplicated"),
    "erases_its_output": ("kill@after:27", "kept no finished work.*raise job.records"),
    "erases_but_remembers": ("kill@after:1", "vanished"),
    "checkpoints_first": ("kill@after:1", "1 record missing"),
    "checkpoints_late": ("kill@after:1", "duplicated"),
    "keeps_results_on_local_disk": ("kill@after:1", "missing"),
    "fuses_lines": ("kill@after:1+torn", "1 record missing.*1 torn line"),
    "counts_lines": ("kill@after:1+torn", "1 record missing.*1 torn line"),
    "reshuffles": ("kill@after:1", "missing.*duplicated"),
    "shifts_answers": ("kill@after:1", "filed with another id's answer"),
    "swallows_errors": ("outage@after:1", "outage@.*saved without an answer"),
    "saves_errors_as_answers": ("outage@after:1", "outage@.*saved without an answer"),
    "asks_twice_and_forgets": ("kill@after:27", "kept no finished work"),
    "leaves_a_stale_lock": (
        "kill@after:1",
        "After a stop it exited with status 1.*FileExistsError",
    ),
    "flushes_twice_on_sigterm": ("term@during:2", "term@.*1 record duplicated"),
    "drops_the_last_batch": ("none", "fails with no stop at all.*2 records missing"),
}
"""For each job: a schedule that breaks it, and the diagnosis."""


@pytest.fixture
def resume(project, serve):
    def run(job_command, *arguments, engine=None, **job):
        engine = engine or {"url": serve(delay=0.005).url}
        plan = stages((30, 4), rehearse=True)
        return project.gate(
            "-k", "resume", *arguments, stage=plan, job={"command": job_command, **job}, **engine
        )

    return run


@pytest.mark.parametrize("name", BUGGY)
@pytest.mark.parametrize("search", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_buggy_job_fails_with_the_right_diagnosis(resume, name, search):
    schedule, diagnosis = BUGGY[name]
    job = {"torn_line": "torn" in schedule} if search else {"schedule": schedule}
    message = resume(command(name), **job).expect(1).gate("resume")["message"]
    assert re.search(diagnosis, message, re.DOTALL), message


@pytest.mark.parametrize(
    "name", slow_except("good_log", of=["good_log", "good_shards", "good_database"])
)
def test_a_correct_job_passes_twenty_schedules_for_one_pass_of_the_engine(resume, serve, name):
    server = serve(delay=0.005)
    job = {"schedules": 20, "torn_line": name == "good_log", "time_budget": "5m", "hang": "0.2s"}
    run = resume(command(name), engine={"url": server.url}, **job).expect(0)
    trials = run.report["resume"]["1"]["trials"]
    assert len(trials) >= 20
    assert [trial["live"] for trial in trials] == [True] + [False] * (len(trials) - 1)
    assert trials[0]["answers_matched"] > 15
    assert server.stats["count"] == 3 + 30 + 30  # The warm-up, the stage, and the live trial.
    assert run.gate("resume")["unproven"] == []


def test_a_failure_is_shrunk_and_its_printed_command_repeats_it(resume):
    message = resume(command("appends_from_the_top")).gate("resume")["message"]
    assert message.endswith(" --gpu-stage=1 -k resume --gpu-set job.schedule=kill@after:1")
    again = resume(command("appends_from_the_top"), "--gpu-set", message.split()[-1])
    again.expect(1, "1 record duplicated", "32 calls, of which 2 were repeats")


def test_redone_work_is_reported_and_fails_above_the_users_limit(resume):
    schedule = {"schedule": "kill@after:15"}
    passed = resume(command("good_shards"), **schedule).expect(0)
    assert "7 records redone" in passed.gate("resume")["message"]
    resume(command("good_shards"), max_redone=6, **schedule).expect(1, "it redid 7 records")


def test_a_job_that_loops_on_one_record_stalls(resume):
    run = resume(command("never_satisfied"), "--gpu-set=stall_timeout=2s", schedule="kill@after:5")
    run.expect(1, "no progress for 2 s")


def test_a_job_that_no_stop_can_reach_fails(resume):
    all_at_once = [
        "sh",
        "-c",
        'sed s/body/answer/ "$0" > .draft; mv .draft "$1"',
        "{input}",
        "{output}",
    ]
    resume(all_at_once).expect(1, "No stop landed before the job ended")


def test_a_job_that_ignores_sigterm_is_killed_after_the_grace_period(resume):
    hangs_once = 'trap "" TERM; "$@"; [ -e "$7/seen" ] || { touch "$7/seen"; sleep 600; }'
    run = resume(
        ["sh", "-c", hangs_once, "sh", *command("good_log")], schedule="term@after:5", grace="0.5s"
    )
    [stop] = run.expect(0).report["resume"]["1"]["trials"][0]["stops"]
    assert stop["restarted_s"] - stop["at_s"] >= 0.5


@pytest.mark.parametrize("forgetful", [False, True])
def test_a_job_with_its_own_model_is_stopped_by_its_output_with_the_gpu_free(
    project, resume, forgetful
):
    if forgetful:
        project.write("forgetful", "")
    engine_is_gone = '! kill -0 "$(cat pids)" && exec "$@"'
    job = ["sh", "-c", engine_is_gone, "sh", *command("own_model", url="x://")]
    run = resume(job, engine={"engine_command": server_command(pid_file=project.path / "pids")})
    run.expect(1, "kept no finished work") if forgetful else run.expect(0, "could not be traced")


def test_the_fixture_offers_the_same_to_a_users_test(project, serve):
    project.configure(url=serve(delay=0.005).url)
    project.write(
        "test_jobs.py",
        f"def test_good(crash_audit):\n"
        f"    assert len(crash_audit({command('good_log')}, schedules=2).trials) == 4\n"
        f"def test_bad(crash_audit):\n"
        f"    crash_audit({command('checkpoints_first')}, records=10)\n",
    )
    project.pytest().expect(
        1, "1 failed, 1 passed", "missing", "-k test_bad --gpu-set job.schedule="
    )
