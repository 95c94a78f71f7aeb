import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.workload.numbers import parse_gold
from pytest_batchgpu.workload.practice import practice_records
from pytest_batchgpu.workload.workload import load_workload

ROWS = [{"id": n, "question": f"Half of {2 * n}, {{please}}?", "answer": n} for n in range(1, 9)]


def load(dataset, **settings):
    return load_workload(validate({"dataset": str(dataset), **settings}))


def essence(workload):
    return [(record.id, record.question, record.answer) for record in workload]


def test_every_format_and_row_order_gives_the_same_shuffle(project):
    table = "".join(f'{r["id"]},"{r["question"]}",{r["answer"]}\n' for r in ROWS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), project.path / "d.parquet")
    project.write("splits/train.jsonl", ROWS[:1])
    others = [
        project.write("d.json", json.dumps(ROWS, indent=1)),
        project.write("d.csv", "ID,Question,Answer\n" + table),
        project.write("splits/test-0.jsonl", ROWS[::-1]).parent,
        project.path / "d.parquet",
    ]
    expected = essence(load(project.write("d.jsonl", ROWS)))
    assert [essence(load(other)) for other in others] == [expected] * 4
    assert [row[0] for row in expected] != sorted(row[0] for row in expected)
    assert essence(load(project.path / "d.jsonl", seed=1)) != expected


def test_a_hub_dataset_comes_through_the_datasets_library(project, monkeypatch):
    import datasets

    asked = []
    splits = {
        "train": datasets.Dataset.from_list(ROWS[:1]),
        "test": datasets.Dataset.from_list(ROWS),
    }
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a: asked.append(a) or datasets.DatasetDict(splits)
    )
    assert essence(load("gsm8k")) == essence(load(project.write("d.jsonl", ROWS)))
    assert len(load("acme/sums", data={"config": "easy", "split": "train"})) == 1
    assert asked == [("openai/gsm8k", "main"), ("acme/sums", "easy")]
    with pytest.raises(InputError, match="splits train, test"):
        load("acme/sums", data={"split": "dev"})


def test_named_fields_a_template_a_system_message_and_examples(project):
    dataset = project.write(
        "d.jsonl", [{"key": "a", "doc": "Text {lang}", "lang": "fr", "label": "x"}]
    )
    examples = project.write("e.jsonl", [{"key": "b", "doc": "Other", "lang": "de", "label": "y"}])
    workload = load(
        dataset,
        data={"id_field": "key", "prompt_field": "doc", "answer_field": "label"},
        prompt={
            "template": '{lang}: {question} as {"a": 1}',
            "system": "Be brief.",
            "examples": str(examples),
        },
        scorer="exact",
        sampling={"temperature": 0.5},
    )
    body = workload.request(workload.records[0])
    assert [message["content"] for message in body["messages"]] == [
        "Be brief.",
        'de: Other as {"a": 1}',
        "y",
        'fr: Text {lang} as {"a": 1}',
    ]
    assert (body["temperature"], body["max_tokens"]) == (0.5, 512)


def test_a_base_model_gets_one_prompt_and_a_stop_that_spares_its_reasoning():
    workload = load("practice", prompt={"chat": False})
    body = workload.request(workload.records[0])
    assert body["prompt"].count("Question: ") == 4
    assert body["prompt"].endswith("\nAnswer:")
    assert body["stop"] == ["\nQuestion:"]


def test_a_batch_files_requests_are_sent_as_they_are(project):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 1}
    workload = load(project.write("b.jsonl", [{"custom_id": "r1", "body": body | {"model": "m"}}]))
    assert (workload.records[0].id, workload.has_gold) == ("r1", False)
    assert workload.request(workload.records[0]) == body


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "is empty"),
        ([{"doc": "x"}], {}, "line 1: .*data.prompt_field"),
        ([ROWS[0] | {"answer": "Paris"}], {}, 'line 1: .*scorer = "exact"'),
        ([ROWS[0] | {"answer": float("nan")}], {"scorer": "exact"}, "line 1: the answer field"),
        ([ROWS[0] | {"question": float("nan")}], {}, "line 1: the prompt field"),
        (ROWS, {"prompt": {"template": "{qestion}"}}, "uses {qestion}"),
        (ROWS, {"prompt": {"template": "{question} {Ticket Txt}"}}, "uses {Ticket Txt}"),
        (ROWS, {"prompt": {"template": "{question} in boxed{Answer}"}}, "show the model the gold"),
        (ROWS, {"prompt": {"template": "Solve {{question}}"}}, "in single braces"),
        (ROWS, {"prompt": {"template": "Solve it."}}, "Put {question} in it"),
        (ROWS, {"prompt": {"shots": 2}}, "needs prompt.examples"),
        (ROWS, {"prompt": {"examples": "d.jsonl"}}, "is also scored"),
    ],
)
def test_bad_data_is_refused_with_its_place(project, monkeypatch, rows, settings, message):
    monkeypatch.chdir(project.path)
    with pytest.raises(InputError, match=message):
        load(project.write("d.jsonl", rows), **settings)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], ROWS[1] | {"id": "1"}], r"line 2: the id '1' is repeated from .*line 1"),
        ([ROWS[0], {"id": 2, "answer": 1}], "line 2: the prompt field 'question' is missing"),
        ([ROWS[0], {"id": 2, "question": "?"}], "line 2: the answer field"),
        ([{"id": 2, "question": "?"}, ROWS[0]], "line 1: the answer field"),
    ],
)
def test_a_bad_row_is_left_out_and_named_with_its_place(project, rows, message):
    workload = load(project.write("d.jsonl", rows))
    assert [record.id for record in workload] == ["1"]
    assert re.search(message, "\n".join(workload.notes))


def test_practice_problems_differ_and_nest():
    many = practice_records(20_000)
    assert len({record.question for record in many}) == 20_000
    assert all(parse_gold(record.answer) > 0 for record in many)
    assert practice_records(10) == many[:10] != practice_records(10, seed=1)


@pytest.mark.parametrize("columns", [("instruction", "text"), ("text", "question")])
def test_the_gold_answer_is_never_taken_for_the_prompt(project, columns):
    prompt, gold = columns
    file = project.write("d.jsonl", [{prompt: "Add 2 and 2.", gold: "4"}])
    settings = {"dataset": str(file), "data": {"answer_field": gold}}
    with pytest.raises(InputError, match="both the prompt and the gold answer"):
        load_workload(validate(settings))
    settings["data"]["prompt_field"] = prompt
    assert load_workload(validate(settings)).records[0].question == "Add 2 and 2."
