import pytest

from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.template import render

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
    assert render(template, RECORD) == prompt
