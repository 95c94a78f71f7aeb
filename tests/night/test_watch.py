"""batchgpu run --rehearsal"""

import json
import random
import shutil

import numpy
import pytest

from pytest_batchgpu.checks.canaries import Controls, since_the_onset, worst_stretch
from pytest_batchgpu.routes.sketch import sketch_of
from tests.evidence import answers
from tests.night.batches import is_right, sums
from tests.support import FakeServer, Project, read_jsonl, stages, wait_until


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("rehearsal"))
    with FakeServer(delay=0.02, rewords=0.3) as server:
        return (
            project.gate(
                url=server.url,
                dataset=project.write("sample.jsonl", sums(200, first=10**6)),
                stage=stages((200, 8), (200, 32)),
                window={"duration": "1h", "records": 5000, "price_per_hour": 3600},
            )
            .expect(0)
            .folder
        )


@pytest.fixture
def night(project, rehearsal):
    def arguments(server, count):
        project.write("in.jsonl", sums(count))
        files = ["--input=in.jsonl", "--output=out.jsonl"]
        return ["run", f"--rehearsal={rehearsal}", *files, f"--url={server.url}"]

    return arguments


def saved(project, name):
    """Whether each row of one of the job's own files has its own answer, by its id."""
    texts = {
        row["custom_id"]: row["response"]["body"]["choices"][0]["message"]["content"]
        for row in read_jsonl(project.path / f"out.jsonl.{name}")
    }
    return {id_: is_right({"id": id_, "output": text}) for id_, text in texts.items()}


def test_a_healthy_night_mixes_in_canaries_and_saves_none(project, serve, night):
    server = serve(delay=0.02, rewords=0.3)
    run = project.batchgpu(*night(server, 3000))
    run.expect(0, "against a forecast of", "Cost: ", "Canaries: 0 of 31", "0.0% in the rehearsal")
    assert [row["id"] for row in read_jsonl(project.path / "out.jsonl") if is_right(row)] == [
        row["id"] for row in sums(3000)
    ]
    assert (server.stats["count"], server.stats["peak"]) == (3031, 32)
    assert [
        line for line in run.output.splitlines() if "Not as" in line and "url" not in line
    ] == []


@pytest.mark.parametrize(("share", "onset"), [(1, 4000), (0.5, 8000)])
def test_swapped_answers_stop_the_night_and_every_bad_row_is_redone(
    project, serve, night, share, onset
):
    """A rarer fault can have hidden for longer, so it casts doubt on more rows."""
    server = serve(delay=0.002, mix_after=onset, mix_share=share)
    rows = onset + 4000
    project.batchgpu(*night(server, rows)).expect(3, "Quality has gone", "out.jsonl.suspect")
    kept, suspect = saved(project, "journal"), saved(project, "suspect")
    assert server.stats["count"] < onset + 2000
    assert (all(kept.values()), all(suspect.values())) == (True, False)
    assert len(kept) > 1000
    assert not (project.path / "out.jsonl").exists()
    status = json.loads(project.batchgpu("status", "out.jsonl", "--json").output)
    assert (status["suspect"], status["done"]) == (list(suspect), len(kept))

    project.batchgpu(*night(serve(delay=0.002), rows)).expect(0, f"{rows:,} done")
    assert all(map(is_right, read_jsonl(project.path / "out.jsonl")))


def test_bad_rows_from_before_a_kill_are_suspect_too(project, serve, night):
    server = serve(delay=0.002, mix_after=2050, stall_after=2090)
    process = project.start("batchgpu", *night(server, 4000))
    wait_until(lambda: server.stats["count"] > 2120)
    process.kill()
    project.finish(process)
    assert not all(saved(project, "journal").values())
    project.batchgpu(*night(serve(delay=0.002, mix_after=1), 4000)).expect(3, "Quality has gone")
    assert all(saved(project, "journal").values())


def test_rows_in_doubt_at_a_kill_are_redone_though_the_engine_was_repaired(project, serve, night):
    server = serve(delay=0, mix_after=250, stall_after=304)  # That request is a canary.
    process = project.start("batchgpu", *night(server, 2000), "--batch-size=1")
    wait_until(lambda: server.stats["count"] > 304)
    process.kill()
    project.finish(process)
    assert not all(saved(project, "journal").values())
    project.batchgpu(*night(serve(delay=0.002), 2000)).expect(0, "quality was in doubt")
    assert all(map(is_right, read_jsonl(project.path / "out.jsonl")))


def test_a_withdrawal_that_failed_is_made_at_the_next_start(project, serve, night):
    (in_the_way := project.path / "out.jsonl.suspect").mkdir()
    project.batchgpu(*night(serve(delay=0.002, mix_after=1000), 2000)).expect(3, "Cannot write")
    assert not all(saved(project, "journal").values())
    in_the_way.rmdir()
    project.batchgpu(*night(serve(delay=0.002), 2000)).expect(0, "quality was in doubt")
    assert all(map(is_right, read_jsonl(project.path / "out.jsonl")))


def test_invalid_answers_that_the_rehearsal_lacked_stop_the_night(project, serve, night):
    server = serve(delay=0.002, empty_share=0.3)
    project.batchgpu(*night(server, 5000), "--attempts=20").expect(3, "Quality has gone")


def test_invalid_answers_that_a_retry_mends_are_told(project, serve, night):
    """The canaries, whose numbers start with 1000, are spared. Empty ones would stop the job."""
    server = serve(delay=0.002, empty_share=0.3, never_empty="1000")
    run = project.batchgpu(*night(server, 90), "--attempts=20")
    run.expect(0, "Invalid answers: 0 ", "Invalid at the first try: ")


def test_as_many_invalid_answers_as_in_the_rehearsal_do_not_stop_the_night(project, serve):
    url, plan = serve(delay=0.02, empty_share=0.2).url, stages((200, 8), (200, 32))
    dataset = project.write("sample.jsonl", sums(200, first=10**6))
    project.gate(url=url, dataset=dataset, stage=plan, gates={"max_error_rate": 0.4}).expect(0)
    project.write("in.jsonl", sums(5000))
    files = ["--input=in.jsonl", "--output=out.jsonl", "--attempts=20", "--batch-size=256"]
    project.batchgpu("run", "--rehearsal=run", *files).expect(0, "5,000 done")


def test_an_outage_is_no_loss_of_quality(project, serve, night):
    project.batchgpu(*night(serve(delay=0.002, outage=[1, 1, "error"]), 500)).expect(0)


def test_a_slow_night_with_more_answers_cut_off_is_told(project, serve, night):
    run = project.batchgpu(*night(serve(delay=0.3, cut_above=1), 400))
    run.expect(1, "and the rehearsal promised", "More answers are cut off than before")


def test_every_difference_is_named(project, serve, night):
    changes = ["--set=max_tokens=99", "--set=prompt.system=Add.", "--batch-size=5"]
    project.batchgpu(*night(serve(delay=0), 20), *changes).expect(
        0, "rehearsed: sampling", "'max_tokens': 99", "prompt_hash", "batch size: 32 -> 5"
    )


def test_another_model_is_refused_at_the_start_and_half_way(project, serve, night):
    project.batchgpu(*night(serve(models=["other"]), 50)).expect(4, "The model changed", "other")
    project.batchgpu(*night(serve(renamed_after=100), 500)).expect(3, "answer from fallback-model")
    assert "fallback" not in (project.path / "out.jsonl.journal").read_text()


@pytest.mark.parametrize(
    ("options", "verdict"), [(["--gpu-set=gates.max_p99=1ms"], "fail"), (["-k=errors"], "partial")]
)
def test_a_run_that_did_not_pass_is_refused(project, serve, options, verdict):
    project.gate(*options, url=serve().url)
    project.write("in.jsonl", sums(5))
    run = project.batchgpu("run", "--rehearsal=run", "--input=in.jsonl", "--output=out.csv")
    run.expect(4, f"did not pass: its verdict is {verdict}")


def test_a_rehearsal_without_saved_requests_says_that_quality_is_not_watched(
    project, serve, night, rehearsal
):
    (shutil.copytree(rehearsal, project.path / "older") / "requests.jsonl").unlink()
    run = project.batchgpu(*night(serve(), 20), "--rehearsal=older")
    run.expect(0, "quality is not watched", "against a forecast")


def controls_of(texts):
    rehearsed = answers(texts, "Prompt {}")
    return Controls(rehearsed, rehearsed, greedy=True)


def test_labels_and_vectors_are_judged_as_fidelity_judges_them():
    labels = controls_of(["billing", "refund", "other"] * 30)
    assert (labels.fault("0", "Billing."), labels.fault("0", "refund")) == (
        None,
        "not the rehearsed label",
    )
    rng = numpy.random.default_rng(0)
    rows = rng.normal(size=(50, 1, 384))
    vectors = controls_of([sketch_of("embedding", each) for each in rows])
    assert vectors.fault("0", sketch_of("embedding", rows[0] + rng.normal(0, 0.01, 384))) is None
    assert vectors.share_of_swaps_seen() == 1
    assert controls_of(["yes"] * 50).share_of_swaps_seen() == 0


@pytest.mark.parametrize("rate", [0.2, 0.5, 1])
def test_the_suspect_stretch_reaches_back_past_the_onset(rate):
    for seed in range(200):
        rng = random.Random(seed)
        flags = [rng.random() < 0.01 for _ in range(300)]
        while (stretch := worst_stretch(flags, 0.02, 500)).p > 1e-6:
            flags.append(rng.random() < rate)
        assert since_the_onset(flags, stretch) > len(flags) - 300 > 0
