"""A later start pays only for the rows that changed."""

import json
import random

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import batch, sums
from tests.support import read_jsonl


def as_lines(rows):
    return [
        {
            "custom_id": row["id"],
            "body": {"model": "m", "messages": [{"role": "user", "content": row["question"]}]},
        }
        for row in rows
    ]


def without_ids(rows):
    return [{"question": row["question"]} for row in rows]


def answers_in(path):
    return [
        row["response"]["body"]["choices"][0]["message"]["content"]
        if "response" in row
        else row["output"]
        for row in read_jsonl(path)
    ]


def edited(rows):
    """Of 40 rows, 3 go and 2 change. 5 are new, and all are shuffled."""
    changed = [row | {"question": f"{row['question']} more"} for row in rows[3:5]]
    after = [*changed, *rows[5:], *sums(5, first=100)]
    random.Random(0).shuffle(after)
    return after


@pytest.mark.parametrize(
    ("form", "counts"),
    [
        (list, "5 new, 2 changed, 3 gone, 35 kept"),
        (as_lines, "5 new, 2 changed, 3 gone, 35 kept"),
        (without_ids, "7 new, 0 changed, 5 gone, 35 kept"),
    ],
)
def test_only_new_and_changed_rows_are_sent(project, scripted, run, form, counts):
    project.write("in.jsonl", form(sums(40)))
    run(scripted()).expect(0)
    project.write("in.jsonl", form(rows := edited(sums(40))))
    before = {path: path.read_bytes() for path in project.path.iterdir()}

    server = scripted()
    run(server, "--dry-run").expect(0, counts, "would send 7 requests", "user:\n    Ada has")
    assert ({path: path.read_bytes() for path in project.path.iterdir()}, server.keys) == (
        before,
        set(),
    )
    if form is not without_ids:
        audit = project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl", "--json")
        assert sorted(json.loads(audit.expect(1).output)["changed"]) == ["r3", "r4"]

    run(server).expect(0, counts)
    assert len(server.prompts) == 7
    assert answers_in(project.path / "out.jsonl") == [f"About {row['question']}" for row in rows]
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl").expect(0, "Clean")


def test_sampled_rows_without_ids_each_keep_an_answer_of_their_own(project, scripted, run):
    server = scripted(lambda _, number: chat(f"Draw {number}"))
    for count in (3, 5, 4):
        project.write("in.jsonl", [{"question": "A name?"}] * count)
        run(server, "--set=sampling.temperature=1", "--batch-size=1").expect(0)
    assert answers_in(project.path / "out.jsonl") == [f"Draw {n}" for n in (1, 2, 3, 4)]
    assert len(server.prompts) == 5


@pytest.mark.parametrize("form", [list, as_lines])
def test_no_output_is_lost_before_its_successor_is_whole(project, scripted, run, form):
    project.write("in.jsonl", form(sums(40)))
    run(scripted()).expect(0)
    first = (project.path / "out.jsonl").read_bytes()
    project.write("in.jsonl", form(edited(sums(40))))
    down = scripted(lambda *_: (503, "down"))
    run(down, "--patience=1s").expect(3, "35 done")
    old, part = ("out.jsonl", "out.partial.jsonl")
    if form is as_lines:
        old, part = ("out.jsonl.previous", "out.jsonl")
    assert (project.path / old).read_bytes() == first
    assert len(read_jsonl(project.path / part)) == 35
    run(scripted()).expect(0, "42 done")
    assert not [*project.path.glob("*previous"), *project.path.glob("*part*")]


def test_a_file_of_the_partial_tables_name_is_not_ours_to_replace(project, scripted, run):
    project.write("in.jsonl", sums(4))
    mine = project.write("out.partial.jsonl", "mine")
    failing = scripted(lambda _, number: chat() if number < 3 else (503, "down"))
    run(failing, "--patience=1s").expect(3, "did not write out.partial.jsonl")
    run(scripted()).expect(0)
    assert mine.read_text() == "mine"


def test_a_mended_row_is_the_only_one_that_is_sent(project, scripted, run):
    rows = sums(5)
    project.write("in.jsonl", [*rows[:4], rows[4] | {"question": ""}])
    run(server := scripted()).expect(1, "4 done, 1 failed")
    project.write("in.jsonl", rows)
    run(server).expect(0, "0 new, 1 changed, 0 gone, 4 kept")
    assert len(server.prompts) == 5


@pytest.mark.parametrize("form", [list, as_lines])
def test_a_larger_limit_keeps_the_finished_rows(project, scripted, run, form):
    def too_short(prompt, _):
        number = int(prompt.split()[2])
        return chat(
            ["", "Half", "Whole"][min(number, 2)], finish="stop" if number > 1 else "length"
        )

    rows = form(sums(30))
    for line in rows if form is as_lines else ():
        line["body"]["max_tokens"] = 512
    project.write("in.jsonl", rows)
    run(scripted(too_short)).expect(1, "29 done, 1 failed")
    run(server := scripted(), "--set=max_tokens=900", "--retry-failed").expect(0, "limit: 1 ")
    run(server, "--set=max_tokens=900", "--redo=cut-off").expect(0, "limit: 0 ")
    assert [prompt.split()[2] for prompt in server.prompts] == ["0", "1"]
    assert [body["max_tokens"] for body in server.bodies] == [900, 900]


def test_redo_takes_a_file_of_ids(project, scripted, run):
    project.write("in.jsonl", sums(9))
    run(scripted()).expect(0)
    project.write("ids.txt", "\ufeffr7\r\n\r\nr2 \r\n")
    run(server := scripted(), "--redo=ids.txt", "--batch-size=1").expect(0, "redoes 2 kept rows")
    assert [prompt.split()[2] for prompt in server.prompts] == ["2", "7"]
    project.write("ids.txt", "id\nr7\n")
    run(server, "--redo=ids.txt").expect(4, "ids that the input lacks: id")
    run(server, "--redo=cutoff").expect(4, "--redo takes cut-off, all or a file")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("prompt.system=Be brief.", "prompt.system: none -> Be brief."),
        ("sampling.top_p=0.5", "sampling.top_p: none -> 0.5"),
        ("data.prompt_field=shelf", "the prompt's columns: "),
        ("max_tokens=5", "512 -> 5"),
        ("model=other", "The saved answers are from m"),
    ],
)
def test_other_settings_need_redo_all(project, scripted, run, change, shown):
    project.write("in.jsonl", [row | {"shelf": f"Shelf {row['id']}"} for row in sums(6)])
    run(scripted()).expect(0)
    journal = (project.path / "out.jsonl.journal").read_bytes()
    server = scripted(model="other" if "model" in change else "m")
    run(server, f"--set={change}").expect(4, shown, "--redo all")
    assert (project.path / "out.jsonl.journal").read_bytes() == journal
    run(server, f"--set={change}", "--redo=all").expect(0)
    assert len(server.prompts) == 6


def test_sampling_is_not_ignored_by_a_job_that_began_with_its_lines(project, serve, run):
    project.write("in.jsonl", batch(3))
    run(server := serve()).expect(0)
    run(server, "--set=sampling.temperature=1").expect(4, "sampling.temperature: none -> 1")


def test_the_same_command_resumes_a_redo_and_later_begins_another(project, scripted, run):
    project.write("in.jsonl", sums(10))
    run(scripted()).expect(0)
    failing = scripted(lambda _, number: chat() if number < 5 else (503, "down"))
    run(failing, "--redo=all", "--patience=1s").expect(3, "4 done")
    run(server := scripted(), "--redo=all").expect(0)
    assert len(server.prompts) == 6
    run(server, "--redo=all").expect(0)
    assert len(server.prompts) == 16


def test_a_redo_is_a_night_of_its_own_with_its_own_deadline_and_cost(project, serve):
    project.write("in.jsonl", sums(20))
    job = ["run", "--input=in.jsonl", "--output=out.jsonl", f"--url={serve().url}"]
    job += ["--set=window.duration=1h", "--set=window.records=20", "--set=window.price_per_hour=1"]

    def status_after(*options):
        project.batchgpu(*job, *options).expect(0)
        return json.loads(project.batchgpu("status", "out.jsonl", "--json").output)

    first = status_after()
    second = status_after("--redo", project.write("ids.txt", "r1\nr2\n"))
    assert second["deadline"] > first["deadline"]
    assert second["cost"] > first["cost"]
