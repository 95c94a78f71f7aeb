"""scoring.schema is sent to the model, and checked."""

import json

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import batch, sums
from tests.support import read_jsonl, stages

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
NAMED = "--set=scoring.schema=schema.json"


@pytest.fixture
def server(project, scripted):
    project.write("schema.json", json.dumps(SCHEMA))
    project.write("in.jsonl", sums(8))
    return scripted(lambda prompt, _: chat(json.dumps({"n": len(prompt)})))


def formats(server):
    return {json.dumps(body.get("response_format")) for body in server.bodies}


def test_a_line_with_a_form_of_its_own_keeps_it(project, server, run):
    first, second = batch(2)
    first["body"]["response_format"] = {"type": "json_object"}
    project.write("in.jsonl", [first, second])
    run(server, NAMED).expect(0)
    assert sorted(json.loads(each)["type"] for each in formats(server)) == [
        "json_object",
        "json_schema",
    ]


def test_a_job_that_began_without_it_goes_on_until_it_is_redone(project, server, run):
    run(server, NAMED, "--set=scoring.send_schema=false").expect(0)
    project.write("in.jsonl", sums(9))
    run(server, NAMED).expect(0, "began without sending its schema", "8 kept")
    assert formats(server) == {"null"}
    run(server, NAMED, "--redo=all").expect(0)
    assert all(row["n"] for row in read_jsonl(project.path / "out.jsonl"))


def test_a_schema_that_was_not_rehearsed_is_refused(project, server, run):
    settings = {"dataset": "in.jsonl", "scoring": {"schema": "schema.json"}}
    project.gate(url=server.url, stage=stages((8, 4)), **settings).expect(0)
    project.write("schema.json", json.dumps(SCHEMA | {"required": []}))
    run(server, "--rehearsal=run").expect(4, "were not rehearsed", "the schema: ")
