import pytest

from pytest_batchgpu.settings.schema import Data, Settings
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.template import Template
from pytest_batchgpu.workload.workload import load_workload

RECORD = Record(
    "1", "Why {Subject}?", None, fields={"Ticket Text": "Help", "Cost (€)": 3, "Subject": "A"}
)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{question} {subject}", "Why {Subject}? A"),
        ("{Ticket Text}, { ticket text }, {Cost (€)}", "Help, Help, 3"),
        ("boxed{{answer}} or {{your choice}}", "boxed{answer} or {your choice}"),
        ('{"a": {"b": 1}} {yes, no} {}', '{"a": {"b": 1}} {yes, no} {}'),
    ],
)
def test_fields_are_filled_in_and_other_braces_are_text(template, prompt):
    assert Template(template, is_users=True).render(RECORD) == prompt


def test_the_prompt_is_no_gold_answer_even_if_that_field_is_named_question(project):
    rows = project.write("d.jsonl", [{"text": "Paris.", "question": "Which city?"}])
    data = Data(prompt_field="text", answer_field="question")
    workload = load_workload(Settings(dataset=str(rows), data=data, scorer="exact"))
    assert workload.request(workload.records[0])["messages"][0]["content"] == "Paris."
