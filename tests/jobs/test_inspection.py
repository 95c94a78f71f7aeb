"""Tracing saved labels, many of which are alike, to the records that the engine gave them for."""

from pytest_batchgpu.jobs.inspection import inspect_output

ANSWERS = {"1": {"Billing."}, "2": {"billing"}, "3": {"other"}}


def inspect(project, labels, delivered=ANSWERS):
    rows = [{"id": id_, "label": label} for id_, label in zip(ANSWERS, labels, strict=True)]
    found = inspect_output(project.write("out.jsonl", rows), None, ANSWERS, ANSWERS, delivered)
    return found.misfiled, found.audit.failed


def test_a_tidied_label_is_still_the_records_own(project):
    assert inspect(project, ["billing", "billing", "other"]) == ([], [])


def test_another_records_label_is_misfiled(project):
    assert inspect(project, ["other", "billing", "billing"]) == (["1", "3"], [])


def test_a_fallback_label_after_an_error_is_no_answer(project):
    assert inspect(project, ["other", "billing", "other"], delivered={"2", "3"}) == ([], ["1"])
