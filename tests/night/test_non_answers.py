"""A stage, batchgpu run and batchgpu audit agree on what is no answer."""

import json

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import as_version_0_1_saved_it, batch
from tests.support import read_jsonl, stages

TOOL = {"type": "function", "function": {"name": "file", "parameters": {"type": "object"}}}
CALL = {"function": {"name": "file", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Here is what I told you before. " * 340},
    {"role": "assistant", "content": "Noted."},
]
KINDS = {
    "choice": ({"structured_outputs": {"choice": ["a"]}}, chat("a"), chat("So, a."), "choices"),
    "guided_json": ({"guided_json": {"type": "array"}}, chat("[1]"), chat("{}"), "its schema"),
    "lost call": (
        {"tools": [TOOL]},
        chat(None, finish="tool_calls", tool_calls=[CALL]),
        chat("Let me file that.", finish="tool_calls"),
        "holds no call",
    ),
    "thought": ({}, chat("<think>Hm</think> So."), chat("<think>Hm</think>\n"), "only a thought"),
    "interrupted": ({}, chat(finish="eos_token"), chat(finish="safety"), "the reason safety"),
    "shortened": ({"messages": HISTORY}, chat(read=2700), chat(read=25), "it counted 25 tokens"),
}


def lines_with(fields):
    def body(number):
        last = {"role": "user", "content": f"Row {number}"}
        return fields | {"model": "m", "messages": [*fields.get("messages", []), last]}

    return [{"custom_id": str(n), "body": body(n)} for n in range(8)]


def result(id_, reply):
    return {"custom_id": id_, "response": {"status_code": 200, "body": reply}, "error": None}


@pytest.mark.parametrize(("fields", "good", "bad", "why"), KINDS.values(), ids=KINDS)
def test_only_that_row_fails_in_all_three(project, scripted, run, fields, good, bad, why):
    server = scripted(lambda prompt, _: bad if prompt == "Row 3" else good)
    project.write("in.jsonl", lines_with(fields))

    stage = project.gate(url=server.url, dataset="in.jsonl", stage=stages((8, 4))).expect(1, why)
    assert [record["id"] for record in stage.records if record["error"]] == ["3"]

    run(server, "--attempts=2").expect(1, "7 done, 1 failed")
    [failed] = [row for row in read_jsonl(project.path / "out.jsonl") if row["error"]]
    assert (failed["custom_id"], why in failed["error"]["message"]) == ("3", True)

    project.write("theirs.jsonl", [result(str(n), bad if n == 3 else good) for n in range(8)])
    project.batchgpu("audit", "--input=in.jsonl", "--output=theirs.jsonl").expect(1, "1 failed: 3")


def test_an_answer_that_used_every_token_stays_cut_off_after_a_restart(project, scripted, run):
    server = scripted(lambda prompt, _: chat(written=9 if prompt == "Row 3" else 8))
    project.write("in.jsonl", lines_with({"max_tokens": 9}))
    for _ in range(2):
        run(server, "--output=out.csv").expect(0, "Cut off at the token limit: 1 ")
    assert (project.path / "out.csv").read_text().count(",length,") == 1
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.csv").expect(0, "limit: 1 answer")


def test_non_answers_that_an_earlier_version_saved_as_done_are_done_again(project, scripted, run):
    project.write("in.jsonl", lines_with({}))
    run(scripted()).expect(0)
    rows = read_jsonl(project.path / "out.jsonl")
    rows[3]["response"]["body"] = chat("<think>Hm</think>")
    project.write("out.jsonl", as_version_0_1_saved_it(lines_with({}), rows))

    run(server := scripted()).expect(0, "redoes 1 saved row", "8 done")
    assert server.prompts == ["Row 3"]


def test_a_failed_line_never_has_a_status_that_reads_as_success(project, scripted, run):
    project.write("in.jsonl", batch(3))
    run(scripted(lambda prompt, _: chat("" if " 1 " in prompt else prompt)), "--attempts=1").expect(
        1
    )
    rows = read_jsonl(project.path / "out.jsonl")
    assert [row["response"]["status_code"] for row in rows] == [200, 502, 200]
    assert json.loads(project.batchgpu("status", "out.jsonl", "--json").output)["invalid"] == 1
