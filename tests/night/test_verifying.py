"""batchgpu run --rehearsal"""

import json
import shutil
import zlib

import pytest

from pytest_batchgpu.night.canaries import Canaries
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.night.rescoring import spells
from pytest_batchgpu.routes.answer import Answer, Choice
from tests.fakes.scripted import chat
from tests.night.batches import batch, is_right, sums
from tests.support import FakeServer, Project, read_jsonl, stages, wait_until


def rehearse(folder, gold=False, **script):
    project = Project(folder)
    rows = sums(200, first=10**6)
    rows = [row | {"answer": str(int(row["id"][1:]) + 2)} for row in rows] if gold else rows
    with FakeServer(delay=0.02, **script) as server:
        run = project.gate(
            url=server.url,
            dataset=project.write("sample.jsonl", rows),
            stage=stages((200, 8), (200, 32)),
            window={"duration": "1h", "records": 5000, "price_per_hour": 3600},
        )
    return run.expect(0).folder


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("rehearsal"), gold=True, rewords=0.3)


@pytest.fixture(scope="module")
def scored_rehearsal(tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("scored"), rewords=0.3, scores=True)


@pytest.fixture
def night(project, rehearsal):
    def arguments(server, count, *others):
        project.write("in.jsonl", sums(count))
        urls = [f"--url={each.url}" for each in (server, *others)]
        return ["run", f"--rehearsal={rehearsal}", "--input=in.jsonl", "--output=out.jsonl", *urls]

    return arguments


@pytest.fixture
def engine(serve):
    return lambda *faults, **script: serve(
        **{"delay": 0.002, "rewords": 0.3} | script, faults=faults
    )


def bad_in(project, name="out.jsonl"):
    rows = read_jsonl(project.path / name)
    return sum(not is_right(row) or "~" in row["output"] for row in rows)


def status_of(project):
    return json.loads(project.batchgpu("status", "out.jsonl", "--json").output)


def test_a_healthy_night_states_its_bound_and_the_next_checks_only_what_is_new(
    project, engine, night
):
    server = engine(delay=0.02)
    run = project.batchgpu(*night(server, 3000))
    run.expect(0, "against a forecast of", "Cost: ", "Canaries: 0 of 34", "0.0% in the rehearsal")
    run.expect(0, "at most 1.0% of the rows are bad", "by asking again", "That cannot see: ")
    status = status_of(project)
    checked = status["verification"]["checked"]["asking again"]
    assert 0 < status["bounds"]["bad_records"] <= 0.01
    assert 300 < checked < 450
    assert (bad_in(project), server.stats["peak"]) == (0, 32)
    assert server.stats["count"] == 3000 + 34 + checked
    assert not [line for line in run.output.splitlines() if "Not as" in line and "url" not in line]

    project.batchgpu(*night(again := engine(), 3000)).expect(0, "at most 1.0%")
    assert again.stats["count"] == 0
    project.batchgpu(*night(again, 3100)).expect(0, "100 new", "at most 1.0%")
    assert 100 < again.stats["count"] < 140


def test_without_a_rehearsal_nothing_is_claimed_until_one_is_given(project, engine, night):
    faulty = engine(["swapped", 0.1, 1, None])
    arguments = night(engine(), 1000)
    project.batchgpu("run", *arguments[2:4], f"--url={faulty.url}").expect(0, "were not verified")
    assert status_of(project)["bounds"] == {"accuracy_drop": None, "bad_records": None}
    assert bad_in(project) > 50
    project.batchgpu(*arguments).expect(0, "Quality has gone", "of the rows are bad")
    assert bad_in(project) <= 10


@pytest.mark.parametrize(
    "fault",
    [["swapped", 1, 4000, None], ["swapped", 0.05, 1, None], ["refused", 0.1, 3000, None]],
    ids=str,
)
def test_a_lasting_fault_stops_the_night_and_a_repair_leaves_few_bad_rows(
    project, engine, night, fault
):
    project.batchgpu(*night(engine(fault), 6000)).expect(3, "Quality has gone", "Repair the engine")
    assert not (project.path / "out.jsonl").exists()
    status = status_of(project)
    suspect = {row["custom_id"] for row in read_jsonl(project.path / "out.jsonl.suspect")}
    assert (set(status["suspect"]), status["bounds"]["bad_records"]) == (suspect, None)
    if fault[1] == 1:
        assert (bad_in(project, "out.partial.jsonl"), status["done"] > 1000) == (0, True)

    project.batchgpu(*night(engine(), 6000)).expect(0, "6,000 done")
    assert bad_in(project) <= 60
    assert not (project.path / "out.partial.jsonl").exists()


def test_a_fault_that_has_passed_is_mended_and_the_night_goes_on(project, engine, night):
    """Nothing is checked until there are rows to learn from, and by then it is over."""
    server = engine(["swapped", 0.5, 20, 90], ["swapped", 0.5, 140, 190])
    project.batchgpu(*night(server, 3000)).expect(0, "Quality has gone", "does them again")
    assert bad_in(project) == 0


def test_a_fault_that_repeats_itself_is_seen_by_the_canaries_gold(project, engine, night):
    run = project.batchgpu(*night(engine(["wrong", 1, 1, None]), 5000))
    run.expect(3, "is wrong, and was right in the rehearsal", "0 done")


def test_a_single_wrong_token_is_seen_by_token_scores(project, engine, night, scored_rehearsal):
    def run(*faults):
        arguments = night(engine(*faults, scores=True), 2000)
        return project.batchgpu(*arguments, f"--rehearsal={scored_rehearsal}")

    run(["slipped", 0.06, 1, None]).expect(3, "8.9 nats off, at the end of")
    run().expect(0, "by token scores", "a wrong token that is within 3 nats")
    assert list(status_of(project)["verification"]["checked"]) == ["token scores"]
    assert bad_in(project) <= 20
    assert "token_ids" not in (project.path / "out.jsonl.journal").read_text()


def test_tokens_that_fit_do_not_vouch_for_another_text(project, serve, night, scored_rehearsal):
    server = serve(delay=0.002, scores=True, faults=[["swapped", 0.1, 1, None]], swaps_only_text=1)
    run = project.batchgpu(*night(server, 2000), f"--rehearsal={scored_rehearsal}")
    run.expect(3, "Quality has gone")


@pytest.mark.parametrize(
    ("words", "text", "fits"),
    [
        ("<think>Hm.</think> Ada has 4 pens.<|end|>", "Ada has 4 pens.", True),
        (" Ada has 4 pens.", "Ada has 5 pens.", False),
        ("今日は\ufffd\ufffd雨です。", "今日は豪雨です。", True),
        ("今日は雨です。", "猫が好きです。", False),
        ("Сегодня идёт дождь", "Дождь идёт сегодня", False),
        ("Yes.", "Конечно", False),
    ],
)
def test_tokens_have_to_spell_the_text_in_any_script(words, text, fits):
    assert spells(words, text) == fits


def test_a_canary_is_judged_by_a_gold_answer_that_is_too_long_to_save(project, scripted):
    def answer(prompt, ending="right"):
        return f"{'A long answer. ' * 8}It is {ending} for {prompt}"

    rows = [{"question": f"item {n}", "answer": answer(f"item {n}")} for n in range(12)]
    url = scripted(lambda prompt, _: chat(answer(prompt))).url
    settings = {"dataset": project.write("gold.jsonl", rows), "scorer": "exact"}
    run = project.gate(url=url, stage=stages((12, 4)), **settings).expect(0)
    rehearsal = Rehearsal(run.folder)
    canaries = Canaries(rehearsal, rehearsal.run.settings, {})
    id_, request = canaries.requests[0]
    prompt = request.body["messages"][0]["content"]
    faults = [
        canaries.fault(id_, Answer(choices=[Choice(answer(prompt, ending))]))
        for ending in ("right", "wrong")
    ]
    assert faults == [None, "wrong, and was right in the rehearsal"]


def test_a_bad_server_is_named_and_dropped_and_a_dead_one_is_left_out(project, engine, night):
    good, bad, dead = engine(), engine(["wrong", 1, 1, None]), engine()
    dead.process.kill()
    run = project.batchgpu(*night(dead, 3000, good, bad))
    run.expect(0, f"({dead.url}) did not start", f"({bad.url}) was dropped", "3,000 done")
    assert {row["server"] for row in read_jsonl(project.path / "out.jsonl")} == {good.url}
    assert {row["server"] for row in read_jsonl(project.path / "out.jsonl.suspect")} == {bad.url}
    assert bad_in(project) == 0


def test_rows_in_doubt_at_a_kill_are_redone_though_the_engine_was_repaired(project, engine, night):
    server = engine(["wrong", 1, 250, None], delay=0, stall_after=304)  # That is a canary.
    process = project.start("batchgpu", *night(server, 2000), "--batch-size=1")
    wait_until(lambda: server.stats["count"] > 304)
    process.kill()
    project.finish(process)
    project.batchgpu(*night(engine(), 2000)).expect(0, "quality was in doubt", "100 suspect rows")
    assert bad_in(project) == 0


def test_a_withdrawal_that_failed_is_made_at_the_next_start(project, engine, night):
    (in_the_way := project.path / "out.jsonl.suspect").mkdir()
    project.batchgpu(*night(engine(["swapped", 1, 1000, None]), 2000)).expect(3, "Cannot write")
    in_the_way.rmdir()
    project.batchgpu(*night(engine(), 2000)).expect(0, "suspect row")
    assert bad_in(project) == 0


def test_swaps_that_nothing_could_notice_are_no_pass(project, scripted):
    """The labels are pure chance, so one row's is as good as another's."""
    server = scripted(lambda _, number: chat(["red", "green"][zlib.crc32(b"%d" % number**2) % 2]))
    rows = project.write("in.jsonl", sums(600))
    settings = {"dataset": rows, "stage": stages((100, 1)), "sampling": {"temperature": 1}}
    project.gate(url=server.url, **settings).expect(0)
    job = ["run", "--rehearsal=run", "--input=in.jsonl", "--output=out.jsonl"]
    project.batchgpu(*job).expect(1, "above gates.max_bad_records = 1.0%", "only 0.0% of swapped")
    project.batchgpu(*job, "--set=gates.max_bad_records=100%").expect(0, "at most 100.0%")


def test_invalid_answers_that_the_rehearsal_lacked_stop_the_night(project, engine, night):
    run = project.batchgpu(*night(engine(["empty", 0.3, 1, None]), 5000), "--attempts=20")
    run.expect(3, "Quality has gone", "Invalid at the first try: ")


def test_as_many_invalid_answers_as_in_the_rehearsal_do_not_stop_the_night(project, serve):
    url, plan = serve(delay=0.02, empty_share=0.2).url, stages((200, 8), (200, 32))
    dataset = project.write("sample.jsonl", sums(200, first=10**6))
    project.gate(url=url, dataset=dataset, stage=plan, gates={"max_error_rate": 0.4}).expect(0)
    project.write("in.jsonl", sums(5000))
    files = ["--input=in.jsonl", "--output=out.jsonl", "--attempts=20", "--batch-size=256"]
    run = project.batchgpu("run", "--rehearsal=run", *files)
    run.expect(0, "5,000 done", "Invalid answers: 0 ", "Invalid at the first try: ")


def test_an_outage_is_no_loss_of_quality(project, engine, night):
    project.batchgpu(*night(engine(outage=[1, 1, "error"]), 500)).expect(0)


def test_a_slow_night_with_more_answers_cut_off_is_told(project, engine, night):
    run = project.batchgpu(*night(engine(delay=0.3, cut_above=1), 300))
    run.expect(1, "and the rehearsal promised", "More answers are cut off than before")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("prompt.system=Add.", "prompt.system: none -> Add."),
        ("prompt.template=Add: {question}", "prompt.template: {question} -> Add: {question}"),
        ("sampling.temperature=0.7", "sampling.temperature: 0 -> 0.7"),
    ],
)
def test_what_was_not_rehearsed_is_refused(project, engine, night, change, shown):
    project.batchgpu(*night(server := engine(), 20), f"--set={change}").expect(4, shown)
    assert server.stats["count"] == 0


def test_lines_that_sample_are_refused_after_a_greedy_rehearsal(project, engine, night):
    arguments = night(engine(), 0)
    project.write("in.jsonl", [n | {"body": n["body"] | {"temperature": 1}} for n in batch(5)])
    project.batchgpu(*arguments).expect(4, "deterministic -> sampled")


def test_any_other_difference_is_named(project, engine, night):
    run = project.batchgpu(*night(engine(), 20), "--set=max_tokens=999", "--batch-size=5")
    run.expect(0, "rehearsed: sampling", "'max_tokens': 999", "batch size: 32 -> 5")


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


def test_a_rehearsal_without_saved_requests_still_verifies_the_rows(
    project, engine, night, rehearsal
):
    (shutil.copytree(rehearsal, project.path / "older") / "requests.jsonl").unlink()
    run = project.batchgpu(*night(engine(), 20), "--rehearsal=older")
    run.expect(0, "too few requests for canaries", "at most 0.0% of the rows")
