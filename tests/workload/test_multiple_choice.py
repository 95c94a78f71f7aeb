import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.night.sources import Built
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.workload.multiple_choice import letter_in
from pytest_batchgpu.workload.workload import load_workload

COLOURS = ["red", "green", "blue"]


def load(project, options, golds, **settings):
    rows = [{"question": f"Q{n}?", **options, "answer": gold} for n, gold in enumerate(golds)]
    return load_workload(validate({"dataset": str(project.write("d.jsonl", rows)), **settings}))


@pytest.mark.parametrize(
    ("options", "golds"),
    [
        (dict(zip("ABCD", [*COLOURS, ""], strict=True)), "ABC"),
        (dict(zip(["option_1", "option_2", "option_3"], COLOURS, strict=True)), [1, 2, 3]),
        ({"choices": COLOURS}, [0, 1.0, 2]),
        ({"choices": '["red", "green", "blue"]'}, COLOURS),
        ({"options": ["A)red", "B) green", "(C) blue"]}, ["(a)", "b", "C."]),
        ({"options": dict(zip("ABC", COLOURS, strict=True))}, "ABC"),
        ({"choices": {"text": COLOURS, "label": ["1", "2", "3"]}}, "123"),
    ],
    ids=str,
)
def test_the_options_are_shown_and_the_gold_is_their_letter(project, options, golds):
    workload = load(project, options, golds)
    records = sorted(workload, key=lambda record: record.id)
    request = workload.request(records[0])
    assert "Q0?\n\nA. red\nB. green\nC. blue\n\nAnswer" in request["messages"][0]["content"]
    assert [workload.score("B. green", record).correct for record in records] == [
        False,
        True,
        False,
    ]
    assert next(iter(Built.of(str(project.path / "d.jsonl"), validate({})))).body == request


@pytest.mark.parametrize(
    ("golds", "phrase"), [([1, 2], "several ways"), ([0, 3], "names no option")]
)
def test_numbers_that_leave_a_doubt_are_refused(project, golds, phrase):
    with pytest.raises(InputError, match=phrase):
        load(project, {"choices": COLOURS}, golds)


@pytest.mark.parametrize(
    ("options", "settings"),
    [({"a": 1, "b": 2}, {}), ({"choices": COLOURS}, {"prompt": {"template": "{question}"}})],
)
def test_other_columns_and_a_template_of_ones_own_stay_as_they_are(project, options, settings):
    workload = load(project, options, [3], **settings)
    assert workload.request(workload.records[0])["messages"][0]["content"] == "Q0?"
    assert "Not sent" in workload.notes[0]


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("B", "B"),
        ("**C**", "C"),
        ("(A) red", "A"),
        ("B. green\n\nA. red is wrong", "B"),
        ("A is wrong, so the correct answer is: **D**.", "D"),
        ("The answer is B because it is green.", "B"),
        ("<think>The answer is A.</think>\\boxed{C}", "C"),
        ("A red one, I think.", None),
        ("The answer is I don't know.", None),
        ("U.S. law says so.", None),
    ],
)
def test_the_letter_in_an_answer(output, letter):
    assert letter_in(output) == letter


def test_worked_examples_answer_with_letters_too(project):
    rows = [{"question": f"E{n}?", "choices": COLOURS, "answer": n} for n in range(3)]
    prompt = {"examples": str(project.write("examples.jsonl", rows))}
    workload = load(project, {"choices": COLOURS}, [0, 1, 2], prompt=prompt)
    assert [example.answer for example in workload.prompter.examples] == ["A", "B", "C"]


def test_an_option_that_the_first_row_lacks_is_shown_in_the_others(project):
    two = {"question": "Q?", "A": "red", "B": "green", "answer": "A"}
    file = project.write("d.jsonl", [two, two | {"C": "blue", "answer": "C"}])
    workload = load_workload(validate({"dataset": str(file)}))
    [second] = [record for record in workload if record.id == "1"]
    assert "C. blue" in workload.request(second)["messages"][0]["content"]
