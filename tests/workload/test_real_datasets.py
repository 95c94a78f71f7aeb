"""Datasets as people have them: conversations, tables without a header, and decimal commas."""

import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.workload.workload import load_workload


@pytest.fixture
def load(project):
    def load(name, content, **settings):
        return load_workload(validate({"dataset": str(project.write(name, content)), **settings}))

    return load


def pairs(workload):
    return [(r.question, workload.expected(r)) for r in sorted(workload, key=lambda r: r.id)]


def chat(*turns):
    return [{"conversations": [{"from": who, "value": text} for who, text in turns]}]


def test_a_conversation_is_sent_up_to_the_users_last_turn(load):
    turns = [("system", "S"), ("human", "A"), ("gpt", "B"), ("human", "C"), ("gpt", "D")]
    workload = load("d.jsonl", chat(*turns))
    sent = workload.request(workload.records[0])["messages"]
    assert [tuple(each.values()) for each in sent] == [
        ("system", "S"),
        ("user", "A"),
        ("assistant", "B"),
        ("user", "C"),
    ]


def test_a_conversation_without_a_user_is_left_out_and_a_strange_speaker_is_refused(load):
    hello = chat(("human", "Hello"))
    workload = load("d.jsonl", chat() + chat(("gpt", "And so on.")) + hello + hello)
    assert sorted(record.id for record in workload) == ["2", "3"]
    assert any("2 rows cannot be sent" in note for note in workload.notes)
    with pytest.raises(InputError, match="line 1: a turn is from 'observation'"):
        load("d.jsonl", chat(("observation", "Hello")))


@pytest.mark.parametrize(
    ("text", "prompt", "answer"),
    [
        ("A, then?\t0\nB, then?\t1\n", "0", "1"),
        ('\ufeff"A, then?",0\r\n\r\n"B, then?",1\r\n', "0", "1"),
        ("0;A, then?\n1;B, then?", "1", "0"),
        ('0,1\n"A, then?",0\n"B, then?",1\n', "0", "1"),
        (',0,1\n0,"A, then?",0\n1,"B, then?",1\n', "0", "1"),
    ],
    ids=["tabs", "commas", "the label first", "pandas' header", "and its index"],
)
def test_columns_by_number(load, text, prompt, answer):
    workload = load("d.csv", text, data={"prompt_field": prompt, "answer_field": answer})
    assert pairs(workload) == [("A, then?", "0"), ("B, then?", "1")]


def test_a_table_without_a_header_says_what_to_set_and_loses_no_text(load):
    with pytest.raises(InputError, match="no header, give its number"):
        load("d.tsv", "Two and two?\t4\n")
    with pytest.raises(InputError, match="line 2: 2 fields under a first row of 1"):
        load("d.csv", "Hello\nWell, hello\nBye\n", data={"prompt_field": "0"})


@pytest.mark.parametrize(
    ("answers", "read"),
    [
        (["2,5", "1,500", "1.200,75", "7"], ["2.5", "1.5", "1200.75", "7"]),
        (["0,125", "-3", "1.200", "1,5E+03"], ["0.125", "-3", "1200", "1500"]),
        (["1,500", "2.5", "7", "8"], ["1500", "2.5", "7", "8"]),
    ],
)
def test_one_plain_decimal_comma_decides_for_its_column(load, answers, read):
    workload = load("d.csv", "question;answer\n" + "".join(f"Q;{each}\n" for each in answers))
    assert [answer for _, answer in pairs(workload)] == read


def test_commas_are_decimal_only_beside_semicolons_and_only_in_numbers(load):
    with pytest.raises(InputError, match=r"line 3: .*'0\.125'.*line 2 has a decimal comma"):
        load("d.csv", "question;answer\nQ;2,5\nQ;0.125\n")
    with pytest.raises(InputError, match="cannot use the answer '2,5'"):
        load("d.csv", 'question,answer\nQ,"2,5"\n')
    assert pairs(load("d.csv", "question;answer\nQ;2,5\n", scorer="exact")) == [("Q", "2,5")]


@pytest.mark.parametrize(
    ("gold", "output", "scorer"),
    [
        ("\\frac{\\sqrt{2}}{2}", "That is $\\boxed{\\frac{1}{\\sqrt{2}}}$.", "math"),
        ("(1,3)", "The point is $(1, 3)$.", "math"),
        ({"city": "Oslo"}, '{ "city": "Oslo" }', "json"),
        ("billing", "billing", "exact"),
    ],
)
def test_the_scorer_that_an_error_suggests_works(load, gold, output, scorer):
    rows = [{"question": "Q", "answer": gold}]
    with pytest.raises(InputError, match=f'set scorer = "{scorer}"'):
        load("d.jsonl", rows)
    workload = load("d.jsonl", rows, scorer=scorer)
    assert workload.score(output, workload.records[0]).correct
