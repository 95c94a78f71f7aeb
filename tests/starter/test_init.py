"""batchgpu init FILE"""

import csv
import json
import shlex
import tomllib

import pytest

from pytest_batchgpu.cli import main
from pytest_batchgpu.starter import first_answers
from tests.fakes.scripted import chat
from tests.night.batches import batch
from tests.support import read_jsonl

TEAMS = ["billing", "shipping"]
SCHEMA = {"type": "object", "properties": {"team": {"enum": TEAMS}, "why": {"type": "string"}}}
TICKETS = [
    {
        "Ticket ID": f"T{n}",
        "Body": f"Ticket {n} is a question on {TEAMS[n % 2]}",
        "Team": TEAMS[n % 2],
    }
    for n in range(24)
]
QUESTIONS = [
    {
        "question": f"Which is {n}?",
        "choices": [f"{n - n % 3 + k} pens" for k in range(3)],
        "answer": n % 3,
    }
    for n in range(24)
]


def as_csv(rows):
    lines = [rows[0], *(row.values() for row in rows)]
    return "Export of 3 May\r\n" + "".join(";".join(map(str, line)) + "\r\n" for line in lines)


def settings_in(project):
    return tomllib.loads((project.path / "batchgpu.toml").read_text())


def follow(project, init):
    """Run the two commands that init printed."""
    night, _, rehearsal = map(shlex.split, init.expect(0).output.splitlines()[-3:])
    assert (rehearsal[0], night[0]) == ("pytest", "batchgpu")
    run = project.pytest(*rehearsal[1:], "--gpu-set=job.schedules=1", out="rehearsal").expect(0)
    assert "That at most 1.0% of records are bad. Few records" in run.output
    output = night[-1].removeprefix("--output=")
    job = project.batchgpu(*night[1:]).expect(0, "24 done", "rows are bad", f"is in {output}")
    assert "Not as rehearsed" not in job.output
    return run.report["stages"][-1], project.path / output


def test_a_csv_and_a_schema(project, scripted):
    server = scripted(lambda prompt, _: chat(json.dumps({"team": prompt.split()[6]})))
    project.write("my tickets.csv", as_csv(TICKETS))
    project.write("ticket.json", json.dumps(SCHEMA))
    init = project.batchgpu("init", "my tickets.csv", "--schema=ticket.json", f"--url={server.url}")
    assert init.expect(0, "- team: one of billing, shipping").output.count("Right.") == 3
    stage, table = follow(project, init)
    assert stage["correct"] == 24
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert [row["model_team"] for row in rows] == [row["Team"] for row in TICKETS]
    asked = [body for body in server.bodies if "Ticket" in body["messages"][0]["content"]]
    assert asked[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_multiple_choice(project, scripted):
    def choose(prompt, _):
        wanted = prompt.partition("Which is ")[2].partition("?")[0]
        letters = [line[0] for line in prompt.splitlines() if line.endswith(f" {wanted} pens")]
        return chat(f"The answer is {(letters or 'A')[0]}.")

    project.write("quiz.jsonl", QUESTIONS)
    stage, _ = follow(
        project, project.batchgpu("init", "quiz.jsonl", f"--url={scripted(choose).url}")
    )
    assert stage["correct"] == 24


def test_a_batch_file_that_names_one_adapter(project, serve):
    server = serve(models=["base", "fake-model"])
    project.write("in.jsonl", batch(24))
    _, output = follow(project, project.batchgpu("init", "in.jsonl", f"--url={server.url}"))
    assert {row["response"]["body"]["model"] for row in read_jsonl(output)} == {"fake-model"}


@pytest.mark.parametrize(
    ("rows", "options", "data", "scorer"),
    [
        (TICKETS, [], {"id_field": "Ticket ID", "answer_field": "Team"}, "regex"),
        (TICKETS, ["--prompt=billing or shipping? {Body}"], {"answer_field": "Team"}, "regex"),
        (
            TICKETS,
            ["--prompt=Summarise: {Body}"],
            {"answer_field": None, "prompt_field": None},
            None,
        ),
        ([*TICKETS, TICKETS[0] | {"Team": "Billing"}], [], {"answer_field": None}, None),
        (TICKETS, ["--set=data.id_field=Body"], {"id_field": "Body"}, "regex"),
        (
            [{"id": 1, "question": f"{n}+1?", "answer": n + 1} for n in range(9)],
            [],
            {"id_field": ""},
            "numeric",
        ),
        (
            [{"question": f"Who is {n}?", "answer": "Nobody can say for sure."} for n in range(9)],
            [],
            {"answer_field": ""},
            None,
        ),
    ],
)
def test_what_it_proposes(project, rows, options, data, scorer):
    project.write("d.csv", as_csv(rows))
    project.batchgpu("init", "d.csv", *options).expect(0, "user:")
    settings = settings_in(project)
    assert {name: settings["data"].get(name) for name in data} == data
    assert settings.get("scorer") == scorer


def test_text_stays_text_and_a_key_stays_out(project, scripted):
    name = 'Note "x" \\ #'
    project.write("d.jsonl", [{name: f"\x1b[31m a b c d {n}"} for n in range(4)])
    prompt = f'Say """ and \\t, then: {{{name}}}"'
    url = scripted().url.replace("//", "//ada:hunter2hunter2@")
    init = project.batchgpu("init", "d.jsonl", f"--prompt={prompt}", f"--url={url}").expect(0)
    assert settings_in(project)["prompt"]["template"] == prompt
    assert "\x1b" not in init.output
    assert "hunter2" not in init.output + (project.path / "batchgpu.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["absent.csv"], 4, "absent.csv"),
        (["d.csv", "--schema=d.csv"], 4, "is not a JSON schema"),
        (["d.csv", "--prompt={Bodi}"], 4, "Bodi"),
        (["d.csv", "--url=http://127.0.0.1:1"], 1, "Cannot reach"),
        (["--model=m"], 4, "batchgpu init FILE"),
    ],
)
def test_a_refusal_writes_nothing(project, arguments, status, phrase):
    project.write("d.csv", as_csv(TICKETS))
    project.batchgpu("init", *arguments).expect(status, phrase)
    assert not (project.path / "batchgpu.toml").exists()


def test_a_model_for_another_machine_is_written_down_all_the_same(project):
    project.write("d.csv", as_csv(TICKETS))
    init = project.batchgpu("init", "d.csv", "--model=m", "--set=engine_python=/absent")
    init.expect(0, "No answers are shown")
    assert settings_in(project)["model"] == "m"


@pytest.mark.parametrize(("slots", "largest"), [(8, 8), (100, 24)])
def test_the_stages_stop_at_the_engines_cap(project, serve, slots, largest):
    project.write("in.jsonl", batch(24))
    project.batchgpu("init", "in.jsonl", f"--url={serve(slots=slots, delay=0.3).url}").expect(0)
    assert settings_in(project)["stage"][-1]["batch_size"] == largest


def test_a_probe_that_is_cut_short_still_finds_the_cap(project, serve, monkeypatch):
    monkeypatch.setattr(first_answers, "_PROBE_S", 0.5)
    monkeypatch.chdir(project.path)
    project.write("in.jsonl", batch(200))
    server = serve(slots=4, delay=1)
    assert main(["init", "in.jsonl", f"--url={server.url}"]) == 0
    assert settings_in(project)["stage"][-1]["batch_size"] == 4
