"""One bad row fails alone."""

import threading
import time

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import batch, sums
from tests.support import read_jsonl, stages

TEMPLATE = "--set=prompt.template={question} on shelf {shelf}"
BAD = {
    "r1": ({"question": " "}, "the prompt field 'question' is missing or empty"),
    "r2": ({"question": None}, "the prompt field 'question' is missing or empty"),
    "r3": ({"shelf": None}, "uses {shelf}, which is null"),
    "r4": ({"shelf": float("nan")}, "uses {shelf}, which is null"),
    "r5": ({"id": None}, "the id field 'id' is missing"),
    "r9": ({"id": "r8"}, "the id 'r8' is repeated"),
    "r10": ({"question": [{"from": "gpt", "value": "Hi"}]}, "no user speaks"),
}


@pytest.fixture
def rows(project):
    rows = [row | BAD.get(row["id"], [{}])[0] for row in sums(20)]
    del rows[0]["question"]  # Spark leaves a null out, even in the first row.
    project.write("in.jsonl", rows)
    return rows


def test_each_is_in_the_table_in_its_place_with_its_error(project, scripted, run, rows):
    server = scripted()
    for _ in range(2):
        finished = run(server, TEMPLATE, "--retry-failed")
        finished.expect(1, "12 done, 8 failed, 0 left, of 20 records")
    table = read_jsonl(project.path / "out.jsonl")
    assert [row["id"] for row in table] == [row["id"] for row in rows]
    for name, (_, why) in BAD.items():
        assert (table[int(name[1:])]["output"], why in table[int(name[1:])]["error"]) == (
            None,
            True,
        )
    assert all(row["question"] in row["output"] for row in table if not row["error"])
    assert len(server.prompts) == 12


def test_a_rehearsal_leaves_them_out_and_names_them(project, serve, rows):
    window = {"duration": "1h", "input": project.write("real.jsonl", [*sums(5), {"id": "x"}])}
    prompt = {"template": "{question} on shelf {shelf}"}
    run = project.gate(
        url=serve().url, dataset="in.jsonl", prompt=prompt, window=window, stage=stages((12, 4))
    )
    run.expect(0, "8 rows cannot be sent", "in.jsonl, line 2: the prompt", "real.jsonl, line 6: ")
    assert any("8 rows cannot be sent" in note for note in run.report["notes"])
    assert len({record["id"] for record in run.records if record["step"] == "main"}) == 12


def test_batch_output_has_a_line_for_each_at_every_start(project, scripted, run):
    lines = [*batch(4), batch(4)[1], {"custom_id": "no body"}, batch(6)[5] | {"url": "../x"}]
    for more in ([], [], batch(9)[8:]):
        project.write("in.jsonl", lines + more)
        run(scripted()).expect(1, f"{4 + len(more)} done, 3 failed")
        results = read_jsonl(project.path / "out.jsonl")
        failed = [row for row in results if row["error"]]
        assert [row["custom_id"] for row in failed] == ["r1", "no body", "r5"]
        assert {row["response"]["status_code"] for row in failed} == {400}
        assert len(results) == len(lines + more)
    project.write("in.jsonl", batch(4) + batch(9)[8:])
    run(scripted()).expect(0, "5 done, 0 failed")
    assert len(read_jsonl(project.path / "out.jsonl")) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set=prompt.template={qestion}"], "line 1: prompt.template uses {qestion}"),
        (["--set=data.id_field=shelf"], "the id '0' is repeated"),
    ],
)
def test_if_most_are_bad_the_settings_are_refused(project, scripted, run, options, message):
    project.write("in.jsonl", sums(20))
    run(server := scripted(), *options).expect(4, message, "of 20 rows")
    assert (server.prompts, sorted(project.path.iterdir())) == ([], [project.path / "in.jsonl"])


@pytest.mark.parametrize("status", [403, 429])
def test_records_that_are_always_refused_fail_though_they_fill_the_batch(
    project, scripted, run, status
):
    project.write("in.jsonl", [{"text": "big" if n < 4 else "small"} for n in range(12)])
    server = scripted(lambda prompt, _: (status, "not this one") if prompt == "big" else chat())
    run(server, "--batch-size=4").expect(1, "8 done, 4 failed")
    errors = [row["error"] for row in read_jsonl(project.path / "out.jsonl")]
    assert errors == [f"HTTP {status}: not this one"] * 4 + [None] * 8


def test_a_403_for_every_record_is_the_keys_and_fails_none(project, scripted, run):
    project.write("in.jsonl", sums(20))
    server = scripted(lambda _, number: chat() if number < 6 else (403, "revoked"))
    run(server, "--batch-size=1").expect(3, "refused the key", "5 done, 0 failed")


def test_records_that_starve_under_a_real_limit_do_not_fail(project, scripted, run):
    """One request fits at a time, and the lane that has it takes the place again at once."""
    place = threading.Lock()

    def reply(_prompt, _number):
        if not place.acquire(blocking=False):
            return 429, "one at a time"
        time.sleep(0.05)
        place.release()
        return chat()

    project.write("in.jsonl", sums(100))
    run(scripted(reply), "--batch-size=4", "--attempts=1").expect(0, "100 done")
