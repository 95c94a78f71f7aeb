"""One job's answers are all from one model."""

import re

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import sums
from tests.support import read_jsonl, stages


@pytest.fixture(autouse=True)
def rows(project):
    project.write("in.jsonl", sums(30))


def answering_as(name_of):
    return lambda _prompt, number: chat(f"From {name_of(number)}", model=name_of(number))


def outputs(project):
    return {row["output"] for row in read_jsonl(project.path / "out.jsonl")}


def as_an_earlier_version_saved_it(journal):
    journal.write_text(re.sub(r',"model":"[^"]*"}\n', "}\n", journal.read_text()))


@pytest.mark.parametrize("name", ["gpt-4o", "gpt-4o-2024-08-06", "openai/gpt-4o-turbo"])
def test_a_gateways_fallback_is_asked_again(project, scripted, run, name):
    server = scripted(answering_as(lambda n: "gpt-4o-mini" if n % 4 == 0 else name), "gpt-4o")
    for _ in range(2):
        run(server, "--batch-size=1").expect(0, "30 done")
    assert outputs(project) == {f"From {name}"}


def test_a_fallback_with_a_longer_name_that_answers_first_is_taken_back(project, scripted, run):
    server = scripted(answering_as(lambda n: "gpt-4o-mini" if n < 6 else "gpt-4o"), "gpt-4o")
    run(server, "--batch-size=1").expect(0, "first answers were from gpt-4o-mini", "redoes 5 rows")
    assert outputs(project) == {"From gpt-4o"}


def test_a_fallback_that_stays_pauses_the_job_and_fails_no_row(project, scripted, run):
    server = scripted(answering_as(lambda n: "m" if n < 11 else "spare"))
    run(server, "--batch-size=1", "--attempts=1", "--patience=1s").expect(
        3, "the reply is from spare, and the job is on m", "10 done, 0 failed"
    )


def test_an_unrelated_name_needs_an_alias_in_a_stage_and_at_night(project, scripted, run):
    server = scripted(answering_as(lambda _: "Qwen3-8B"), "default")
    run(server, "--attempts=1").expect(3, "No reply is from the job's model", "model_aliases")
    run(server, '--set=model_aliases=["Qwen3-*"]').expect(0)

    settings = {"url": server.url, "dataset": "in.jsonl", "stage": stages((8, 4))}
    assert project.gate(**settings).expect(1, "model_aliases").failed == {("origin", 1)}
    assert ("origin", 1) not in project.gate(model_aliases=["Qwen3-8B"], **settings).failed


@pytest.mark.parametrize("saved_by", ["this version", "an earlier one"])
@pytest.mark.parametrize("left", [0, 20])
@pytest.mark.parametrize("options", [[], ["--model=llama-3-8b"]], ids=["served", "named"])
def test_saved_answers_do_not_pass_for_another_models(
    project, scripted, run, saved_by, left, options
):
    run(scripted(model="llama-3-8b-instruct")).expect(0)
    journal = project.path / "out.jsonl.journal"
    if saved_by != "this version":
        as_an_earlier_version_saved_it(journal)
    project.write("in.jsonl", sums(30 + left))
    before = journal.read_bytes()
    run(scripted(model="llama-3-8b"), *options).expect(
        4, "saved answers are from llama-3-8b-instruct, and this job is on llama-3-8b."
    )
    assert journal.read_bytes() == before
    run(scripted(model="llama-3-8b"), '--set=model_aliases=["llama-3-8b-instruct"]').expect(0)


def test_a_finished_job_needs_no_engine_and_still_knows_its_model(project, scripted, run):
    with scripted(lambda *_: chat(model=None)) as server:
        run(server).expect(0)
    run(server).expect(0, "30 done")
    files = ["--input=in.jsonl", "--output=out.jsonl", "--engine=transformers"]
    project.batchgpu("run", *files, "--model=m").expect(0, "30 done")
    project.batchgpu("run", *files, "--model=other").expect(4, "saved answers are from m,")
