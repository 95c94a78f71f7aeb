"""Tracing saved texts to the records that the engine gave them for."""

import json

from pytest_batchgpu.crash.calls import Calls
from pytest_batchgpu.crash.filing import Filing
from pytest_batchgpu.routes.exchange import Reply

QUESTIONS = {f"What about topic {n}?": str(n) for n in (1, 2, 3)}
ESSAY = "Here is a long and careful essay on {}, which nobody else was given. The end."
ESSAYS = [ESSAY.format(topic) for topic in ("cats", "dogs", "fish")]


def misfiled(answers, saved, asked=QUESTIONS):
    calls = Calls(QUESTIONS)
    for prompt, text in zip(asked, answers, strict=True):
        reply = Reply(200, json.dumps({"choices": [{"text": text}]}).encode())
        calls.add("/v1/completions", {"prompt": prompt}, reply)
    filing = Filing(calls, {id_: question for question, id_ in QUESTIONS.items()})
    return filing.misfiled({str(n): {"answer": text} for n, text in enumerate(saved, 1)})


def test_a_long_part_of_another_records_answer_is_misfiled():
    parts = [essay[8:60].upper() for essay in ESSAYS]
    assert misfiled(ESSAYS, parts) == []
    assert misfiled(ESSAYS, [parts[1], parts[0], parts[2]]) == ["1", "2"]


def test_a_label_that_another_record_got_is_no_evidence():
    assert misfiled(["Category: billing", "billing", "no idea"], ["billing"] * 3) == []


def test_an_answer_to_a_reworded_question_is_not_anothers():
    asked = [
        "What about topic 1?",
        "A prompt that holds no whole question",
        "And nor does this one",
    ]
    assert misfiled(ESSAYS, [ESSAYS[0], ESSAYS[1], ESSAYS[0]], asked) == ["3"]


def test_a_call_is_traced_to_every_question_in_it():
    calls = Calls(QUESTIONS | {"topic 3": "4"})
    assert calls.records_in({"prompt": "a) What about topic 3? b) What about topic 1?"}) == [
        "1",
        "3",
    ]
    turns = [
        {"role": "system", "content": "What about topic 2?"},
        {"role": "user", "content": "Go"},
    ]
    assert calls.records_in({"messages": turns}) == ["2"]
    calls.records_in({"prompt": "ping"})
    assert not calls.untraced
