"""Every row is checked by itself, at night and in an audit."""

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import sums
from tests.support import read_jsonl

LOOP = f"It is{' and so on' * 40}"
SCORERS = """
def names_its_shelf(output, answer, record):
    return int(output) == record.fields["shelf"]

def is_the_gold(output, answer):
    return output == answer.strip()
"""


def errors_in(project):
    return {
        row["id"]: row["error"] for row in read_jsonl(project.path / "out.jsonl") if row["error"]
    }


def test_a_loop_is_tried_again_and_then_is_an_error(project, scripted, run):
    project.write("in.jsonl", sums(4))
    server = scripted(lambda prompt, n: chat(LOOP if n == 1 or "has 2 " in prompt else "Fine."))
    run(server, "--batch-size=1").expect(1, "3 done, 1 failed")
    assert errors_in(project) == {"r2": "the answer has a loop"}
    assert [prompt.split()[2] for prompt in server.prompts] == ["0", "0", "1", "2", "2", "3"]
    run(server, "--retry-failed", "--set=gates.max_bad_records=100%").expect(0)


def test_the_users_scorer_checks_each_row_and_so_does_an_audit(project, scripted, run):
    project.write("in.jsonl", sums(4))
    project.write("mine.py", SCORERS)
    server = scripted(lambda prompt, _: chat({"1": "5", "2": "two"}.get(prompt[8], prompt[8])))
    run(server, "--output=unchecked.csv").expect(0)
    project.configure(scorer="mine:names_its_shelf")
    run(server, "--config=pyproject.toml", "--set=dataset=in.jsonl").expect(1, "2 done, 2 failed")
    errors = errors_in(project)
    assert errors["r1"] == "the scorer rejects the answer"
    assert "the scorer failed on the answer: ValueError" in errors["r2"]

    audit = ["audit", "--input=in.jsonl", "--output=unchecked.csv"]
    project.batchgpu(*audit).expect(0)
    project.batchgpu(*audit, "--config=pyproject.toml").expect(1, "2 failed: r1, r2")


def test_a_scorer_that_needs_gold_is_left_out(project, scripted, run):
    project.write("in.jsonl", sums(4))
    project.write("mine.py", SCORERS)
    run(scripted(), "--set=scorer=mine:is_the_gold").expect(0, "reads a gold answer", "4 done")


@pytest.mark.parametrize(("temperature", "sent"), [(0, 2), (0.7, 6)])
def test_only_deterministic_requests_are_sent_once(project, scripted, run, temperature, sent):
    project.write("in.jsonl", [{"id": n, "question": f"Ticket {n % 2}"} for n in range(6)])
    run(server := scripted(), f"--set=sampling.temperature={temperature}").expect(0, "6 done")
    outputs = [row["output"] for row in read_jsonl(project.path / "out.jsonl")]
    assert (outputs, len(server.prompts)) == (["About Ticket 0", "About Ticket 1"] * 3, sent)


def test_a_shared_answer_still_has_to_fit_each_row(project, scripted, run):
    project.write("in.jsonl", [{"id": n, "question": "Which?", "shelf": n // 2} for n in range(3)])
    project.write("mine.py", SCORERS)
    server = scripted(lambda _, number: chat(str(number - 1)))
    run(server, "--set=scorer=mine:names_its_shelf").expect(0)
    assert [row["output"] for row in read_jsonl(project.path / "out.jsonl")] == ["0", "0", "1"]
