"""batchgpu run"""

import json
import resource
import signal
from datetime import UTC, datetime

import pytest

from pytest_batchgpu.night.options import parse_until
from tests.night.batches import as_csv, assert_each_answered_once, batch, kill_at_random
from tests.support import is_running, pids_in, read_jsonl, server_command, wait_until


@pytest.fixture
def output(project):
    return project.path / "out.jsonl"


@pytest.fixture
def job(project):
    def arguments(server, count=40, batch_size=4):
        project.write("in.jsonl", batch(count))
        return [
            "run",
            "--input=in.jsonl",
            "--output=out.jsonl",
            f"--url={server.url}",
            f"--batch-size={batch_size}",
        ]

    return arguments


def test_it_keeps_the_engine_full_and_a_second_run_does_nothing(project, serve, job, output):
    server = serve(delay=0.3)
    arguments = job(server, 400, batch_size=150)
    project.batchgpu(*arguments).expect(0, "400 done, 0 failed, 0 left")
    project.batchgpu(*arguments).expect(0)
    assert_each_answered_once(output, 400)
    assert (server.stats["peak"], server.stats["count"]) == (150, 400)


def test_random_kills_lose_and_repeat_nothing(project, serve, job, output):
    arguments = job(serve(delay=0.01), 600)
    assert kill_at_random(project, arguments, output, 20) >= 15
    project.batchgpu(*arguments).expect(0)
    assert_each_answered_once(output, 600)


def test_sigterm_saves_what_is_in_flight_even_when_it_comes_twice(project, serve, job, output):
    server = serve(delay=0.5)
    process = project.start("batchgpu", *job(server))
    wait_until(lambda: server.stats["count"] > 4)
    process.send_signal(signal.SIGTERM)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    project.finish(process).expect(3, "left, of 40 records", "to resume")
    assert len(read_jsonl(output)) == server.stats["count"] < 40


def test_until_stops_with_work_left_and_does_not_wait_past_the_grace(project, serve, job, output):
    project.batchgpu(*job(serve(stall_after=6)), "--until=3s", "--grace=0.2s").expect(
        3, "6 done, 0 failed, 34 left"
    )
    project.batchgpu(*job(serve()), "--until=2020-01-01T00:00").expect(3, "--until has passed")
    project.batchgpu(*job(serve())).expect(0)
    assert_each_answered_once(output, 40)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("05:30Z", "2027-01-02T05:30Z"),
        ("23:30+00:00", "2027-01-01T23:30Z"),
        ("24:00Z", "2027-01-02T00:00Z"),
        ("90m", "2027-01-01T23:30Z"),
        ("2027-03-01T00:00+02:00", "2027-02-28T22:00Z"),
    ],
)
def test_the_spellings_of_until(text, expected):
    assert parse_until(text, datetime(2027, 1, 1, 22, tzinfo=UTC)) == datetime.fromisoformat(
        expected
    )


def test_an_outage_costs_no_record_its_attempts(project, serve, job, output):
    project.batchgpu(*job(serve(fail_first=12, fail_status=503)), "--attempts=2").expect(0)
    assert_each_answered_once(output, 40)


def test_retry_after_is_obeyed(project, serve, job):
    server = serve(fail_first=1, fail_status=429, retry_after="2")
    project.batchgpu(*job(server, count=1)).expect(0)
    first, second = (request["at"] for request in server.stats["requests"])
    assert second - first >= 1.99


def test_an_engine_that_stays_down_stops_the_job_and_fails_no_record(project, serve, job, output):
    run = project.batchgpu(*job(serve(fail_every=1, fail_status=503)), "--patience=1s")
    run.expect(3, "HTTP 503", "0 failed, 40 left")


@pytest.mark.parametrize(("status", "calls"), [(400, 1), (500, 3)])
def test_a_lasting_failure_is_recorded_once_and_a_flag_retries_it(
    project, serve, job, output, status, calls
):
    server = serve(fail_containing="has 7 pens", fail_status=status)
    for _ in range(2):
        project.batchgpu(*job(server), "--attempts=3").expect(
            1, "39 done, 1 failed", "--retry-failed"
        )
    assert server.stats["count"] == 39 + calls
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl").expect(1, "1 failed: r7")
    project.batchgpu(*job(serve()), "--retry-failed").expect(0)
    assert_each_answered_once(output, 40)


def test_a_last_record_that_always_times_out_fails_for_good(project, serve, job):
    server = serve(fail_containing="has 0 pens", fail_status=504)
    project.batchgpu(*job(server, count=1), "--attempts=2").expect(1, "1 failed, 0 left")


def test_an_empty_answer_is_not_finished_work(project, serve, job):
    project.batchgpu(*job(serve(answer=""), count=2), "--attempts=1").expect(1, "0 done, 2 failed")


def test_a_second_writer_is_refused(project, serve, job):
    server = serve(stall_after=2)
    first = project.start("batchgpu", *job(server))
    wait_until(lambda: server.stats["count"])
    project.batchgpu(*job(server)).expect(4, "Another batchgpu run is writing")
    first.kill()
    project.finish(first)


def test_a_resaved_input_is_the_same_input(project, serve, job, output):
    arguments = job(serve())
    project.batchgpu(*arguments).expect(0)
    saved, source = output.read_bytes(), (project.path / "in.jsonl").read_text()
    project.write("in.jsonl", source.replace("\n", "\r\n").encode("utf-16"))
    project.batchgpu(*arguments).expect(0)
    assert output.read_bytes() == saved


@pytest.mark.parametrize(
    "content",
    [
        "my notes",
        '{"id": 1, "score": NaN}\n',
        "{broken\n",
        '{"custom_id": "r1", "answer": 3}\n',
        "id,answer\nr1,3\n",
        '{\n "a": 1\n}\n',
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(project, serve, job, output, content):
    output.write_text(content)
    project.batchgpu(*job(serve())).expect(4, "did not write this")
    assert output.read_text() == content


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        (batch(1) * 3, "line 2: the custom_id 'r0' is repeated"),
        ([{"custom_id": "a"}], "line 1: this is not a request"),
    ],
)
def test_a_bad_input_is_refused_before_any_call(project, serve, job, output, rows, message):
    arguments = job(serve())
    project.write("in.jsonl", rows)
    project.batchgpu(*arguments).expect(4, message)
    assert not output.exists()


def test_a_full_disk_is_a_clear_error_and_the_next_run_finishes(project, serve, job, output):
    arguments = job(serve())
    full = project.start(
        "batchgpu",
        *arguments,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    project.finish(full).expect(3, "Cannot write to out.jsonl", "Free some space")
    assert 0 < len(read_jsonl(output)) < 40
    project.batchgpu(*arguments).expect(0)
    assert_each_answered_once(output, 40)


def test_it_starts_and_ends_its_own_engine_and_survives_that_engines_death(project, output):
    project.write("in.jsonl", batch(40))
    pids = project.path / "pids"
    project.configure(engine_command=server_command(die_after=30, pid_file=pids))
    arguments = [
        "run",
        "--input=in.jsonl",
        "--output=out.jsonl",
        "--config=pyproject.toml",
        "--batch-size=4",
    ]
    project.batchgpu(*arguments).expect(3, "The engine died", "out of memory", "0 failed")
    project.batchgpu(*arguments).expect(0)
    assert_each_answered_once(output, 40)
    assert not any(map(is_running, pids_in(pids)))


def test_an_input_saved_as_a_table_is_the_same_input(project, serve, job, output):
    arguments = job(serve())
    project.write("in.jsonl", as_csv(batch(40)))
    project.batchgpu(*arguments).expect(0)
    assert_each_answered_once(output, 40)
    project.write("in.jsonl", batch(40))
    project.batchgpu(*arguments).expect(0, "40 done")


def test_a_row_with_damaged_bytes_is_done_again(project, serve, job, output):
    arguments = job(serve())
    project.batchgpu(*arguments).expect(0)
    before, _, after = output.read_bytes().rpartition(b"pens")
    output.write_bytes(before + b"p\xffns" + after)
    project.batchgpu(*arguments).expect(0, "Dropped 1 torn line")
    assert_each_answered_once(output, 40)


@pytest.mark.parametrize("fault", [404, 400, 500, "error"])
def test_a_burst_of_failures_is_the_servers_and_fails_no_record(project, serve, job, output, fault):
    server = serve(delay=0.01, outage=[100, 2, fault])
    run = project.batchgpu(*job(server, 600, batch_size=32), "--attempts=2")
    run.expect(0, "600 done", "pauses and probes")
    assert_each_answered_once(output, 600)
    assert server.stats["count"] < 750
    assert all("messages" in request for request in server.stats["requests"])


def test_a_server_that_fails_from_the_start_is_probed_with_the_batchs_kind(project, serve, job):
    server = serve(outage=[1, 60, 404])
    project.batchgpu(*job(server), "--attempts=1", "--patience=1s").expect(3, "0 failed, 40 left")
    assert server.stats["requests"][-1]["messages"] == [{"role": "user", "content": "Hi"}]


def test_records_that_are_all_wrong_fail_though_they_come_in_a_burst(project, serve, job):
    project.batchgpu(*job(serve(refuse_beyond_chars=10))).expect(1, "0 done, 40 failed")


def test_a_route_that_the_server_lacks_fails_only_its_own_lines(project, serve, job):
    arguments = job(serve())
    lines = [{"custom_id": n, "url": "/v1/embeddings", "body": {"input": "Hi"}} for n in range(9)]
    project.write("in.jsonl", batch(4) + lines)
    project.batchgpu(*arguments, "--attempts=1").expect(1, "4 done, 9 failed")


def test_rows_that_are_appended_are_new_work(project, serve, job, output):
    server = serve()
    for count in (10, 25, 40):
        project.batchgpu(*job(server, count)).expect(0, f"{count} done")
    assert_each_answered_once(output, 40)
    assert server.stats["count"] == 40


def test_a_job_that_began_with_its_lines_as_they_are_goes_on_with_those(
    project, serve, job, output
):
    server = serve()
    project.batchgpu(*job(server, 10)).expect(0)
    project.configure(max_tokens=7)
    project.batchgpu(*job(server), "--config=pyproject.toml").expect(0, "goes on with those")
    assert_each_answered_once(output, 40)
    assert not any("max_tokens" in request for request in server.stats["requests"])


def test_the_summary_and_the_status_count_what_earlier_starts_did(project, serve, job, output):
    server = serve(cut_above=1, fail_containing="has 7 pens", fail_status=400)
    project.batchgpu(*job(server, 20)).expect(1)
    run = project.batchgpu(*job(server)).expect(1)
    replies = [row["response"]["body"] for row in read_jsonl(output) if not row["error"]]
    cut = sum(reply["choices"][0]["finish_reason"] == "length" for reply in replies)
    written = sum(reply["usage"]["completion_tokens"] for reply in replies)
    run.expect(1, f"Cut off at the token limit: {cut} ", f"{written} written")
    project.batchgpu("status", "out.jsonl").expect(0, "Finished: 39 done, 1 failed, 0 left")
    (project.path / "out.jsonl.status").unlink()
    project.batchgpu("status", "out.jsonl").expect(0, "39 done, 1 failed.", f"{written} written")
    project.batchgpu("status", "other.jsonl").expect(4, "No batchgpu run has worked on")


def test_the_status_of_a_job_that_will_be_late_and_is_then_killed(project, serve, job):
    def status():
        found = project.batchgpu("status", "out.jsonl", "--json")
        return json.loads(found.output) if found.status == 0 else {}

    process = project.start("batchgpu", *job(serve(delay=0.1), 20_000), "--until=2m")
    running = wait_until(lambda: (now := status()).get("expected_finish") and now)
    project.batchgpu("status", "out.jsonl").expect(0, "Running: ", "after the deadline")
    process.kill()
    project.finish(process)
    assert (running["on_time"], running["done"] + running["left"]) == (False, 20_000)
    assert status()["state"] == "killed"
