"""What counts as an answer, and as a report of a failure, in a job's output."""

import pytest

from pytest_batchgpu.crash.inspection import CallLog, inspect_output
from pytest_batchgpu.crash.output import JobOutput
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.settings.schema import Job

QUESTION = "Why did my payment fail?"
REFUSED = CallLog(called={"12"}, delivered=(), struck={"12": "400"}, all_traced=True)


def inspected(project, rows, call_log=None):
    given = {"12": Row("", {"id": 12, "question": QUESTION, "output": "An old answer."})}
    output = JobOutput(project.write("output.jsonl", rows), Job(), None, given)
    return inspect_output(output.read(), ["12"], call_log, project.path)


@pytest.mark.parametrize(("label", "failed"), [("billing", []), (None, ["12"])])
def test_a_copy_of_the_question_is_no_answer(project, label, failed):
    found = inspected(project, [{"id": "12", "question": QUESTION, "label": label}])
    assert found.audit.failed == failed


@pytest.mark.parametrize(("output", "failed"), [("billing", []), ("", ["12"])])
def test_a_column_that_the_job_overwrote_is_judged(project, output, failed):
    found = inspected(project, [{"id": "12", "output": output, "note": None}])
    assert found.audit.failed == failed


@pytest.mark.parametrize(("label", "reported"), [("billing", []), ("refused", ["12"])])
def test_a_copy_of_the_question_reports_no_refusal(project, label, reported):
    found = inspected(project, [{"id": "12", "question": QUESTION, "label": label}], REFUSED)
    assert (found.reported, found.audit.failed) == (reported, [] if reported else ["12"])


@pytest.mark.parametrize(("name", "missing"), [("failed.txt", []), ("error.log", ["12"])])
def test_a_list_of_failures_reports_a_record_and_a_log_does_not(project, name, missing):
    project.write(f"state/{name}", "12\n")
    assert inspected(project, [], REFUSED).audit.missing == missing
