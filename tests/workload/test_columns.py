"""Which files of a folder are read, and which columns make a prompt."""

import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.night.sources import Built
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.workload.workload import load_workload


def as_input(path, **settings):
    source = Built.of(str(path), validate(settings))
    return [each.body["messages"][-1]["content"] for each in source], " ".join(source.notes)


def as_dataset(path, **settings):
    workload = load_workload(validate({"dataset": str(path), "scorer": "exact", **settings}))
    in_order = sorted(workload, key=lambda record: record.id)
    prompts = [workload.request(record)["messages"][-1]["content"] for record in in_order]
    return prompts, " ".join(workload.notes)


both = pytest.mark.parametrize("read", [as_input, as_dataset])


@pytest.fixture
def folder(project):
    def write(*names):
        for name in names:
            project.write(f"in/{name}", [{"text": name}])
        return project.path / "in"

    return write


@both
def test_a_folder_is_all_its_files_but_the_hidden_ones(project, folder, read):
    data = ["a.jsonl", "deep/000000_0", "testimonials.jsonl"]
    path = folder(*data, "_temporary/0/a.jsonl", "_SUCCESS", ".a.jsonl.crc", "README.md")
    (path / "z").symlink_to(project.write("elsewhere/b.jsonl", [{"text": "linked"}]).parent)
    (path / "deep" / "loop").symlink_to(path)
    assert read(path)[0] == [*data, "linked"]


def test_only_a_dataset_is_its_test_split_unasked_and_that_is_said(folder):
    path = folder("test-0.jsonl", "train-0.jsonl")
    assert as_input(path)[0] == ["test-0.jsonl", "train-0.jsonl"]
    for prompts, notes in (as_dataset(path), as_input(path, data={"split": "test"})):
        assert (prompts, "and not train-0.jsonl" in notes) == (["test-0.jsonl"], True)


@both
@pytest.mark.parametrize(
    ("name", "message"),
    [("b.jsonl.zst", "has b.jsonl.zst, in no format"), ("_delta_log/0.json", "deleted rows")],
)
def test_a_folder_that_would_give_the_wrong_rows_is_refused(folder, read, name, message):
    with pytest.raises(InputError, match=message):
        read(folder("a.jsonl", name))


BOTH = {"text": "T", "question": "Q"}
ALPACA = [{"instruction": "Add.", "input": "1, 2"}, {"instruction": "Greet.", "input": None}]


@both
@pytest.mark.parametrize(
    ("rows", "field", "template", "prompts", "said"),
    [
        ([BOTH], "text", "{text} {question}", ["T Q"], "columns text, question."),
        ([BOTH], "text", None, ["T"], "column text. Not sent: question."),
        (
            [{"prompt": "P", "Question": "Q"}],
            None,
            "{prompt} {question}",
            ["P Q"],
            "prompt, Question",
        ),
        ([{"text": "T"}], None, "{question}, {prompt}", ["T, T"], "column text."),
        (ALPACA, None, None, ["Add.\n\n1, 2", "Greet."], "columns instruction, input."),
        (ALPACA, None, "{instruction}/{input}", ["Add./1, 2", "Greet./"], "instruction, input."),
        (ALPACA, None, "{instruction}/{question}", ["Add./1, 2", "Greet./"], "instruction, input."),
        (ALPACA[:1], "input", None, ["1, 2"], "Not sent: instruction."),
        ([{"instruction": "Sum up.", "context": "C"}], None, None, ["Sum up.\n\nC"], "context."),
    ],
)
def test_the_columns_of_a_prompt(project, read, rows, field, template, prompts, said):
    settings = {"data": {"prompt_field": field}, "prompt": {"template": template}}
    found, notes = read(project.write("in.jsonl", rows), **settings)
    assert (found, said in notes) == (prompts, True)


@both
def test_a_name_that_could_mean_either_column_is_refused(project, read):
    settings = {"data": {"prompt_field": "text"}, "prompt": {"template": "Sum up: {question}"}}
    with pytest.raises(InputError, match=r"could be the column question.*Write \{text\}"):
        read(project.write("in.jsonl", [BOTH]), **settings)


@both
@pytest.mark.parametrize("name", ["d.csv", "d.jsonl"])
def test_a_template_that_names_its_columns_needs_no_prompt_field(project, read, name):
    rows = [{"Subject": "", "Body": "Late."}, {"Subject": "Bill", "Body": "Twice."}]
    file = project.write(name, rows if "json" in name else "Subject,Body\n,Late.\nBill,Twice.\n")
    assert read(file, prompt={"template": "{subject}: {Body}"})[0] == [": Late.", "Bill: Twice."]


@both
def test_a_list_of_texts_is_turns_or_the_parts_of_one_text(project, read):
    prompts, notes = read(project.write("d.jsonl", [{"turns": ["Plan it.", "Now cheaper."]}]))
    assert (prompts, "Only the first turn" in notes) == (["Plan it."], True)
    assert read(project.write("d.jsonl", [{"text": ["One.", "Two."]}]))[0] == ["One.\n\nTwo."]
