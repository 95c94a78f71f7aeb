import pytest

from pytest_batchgpu.routes import thoughts

FORMS = [
    ("<think>", "</think>", ""),
    ("<think>\n", "\n</think>\n<answer>\n", "\n</answer>"),
    ("<think>", "</think>\n<response>", "</response>\n"),
    ("<think:6124c78e>", "</think:6124c78e>", ""),
    ("<seed:think>", "</seed:think>", ""),
    ("<mm:think>", "</mm:think>", ""),
    ("<ifm|think_fast>", "</ifm|think_fast>", ""),
    ("[THINK]", "[/THINK]", ""),
    ("<|channel|>analysis<|message|>", "<|end|>assistant<|channel|>final<|message|>", ""),
    ("<|channel>thought\n", "<channel|>", ""),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>", ""),
    ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>", ""),
    ("Here is my thought process: ", "\nHere is my response: ", ""),
]


@pytest.mark.parametrize(("opening", "closing", "ending"), FORMS)
def test_a_thought_is_no_part_of_the_answer(opening, closing, ending):
    whole, cut_off = f"{opening}Is it 3?{closing}It is 4.{ending}", f"{opening}Is it 3?"
    assert thoughts.without_a_thought(whole) == thoughts.visible_part(whole).strip() == "It is 4."
    assert [thoughts.is_only_a_thought(each) for each in (whole, cut_off)] == [False, True]
    assert [thoughts.ends_in_a_thought(each) for each in (whole, cut_off)] == [False, True]
    assert not thoughts.began_in_a_thought(whole)


@pytest.mark.parametrize(
    "text",
    [
        " It is 4.\n",
        '{"tag": "<think>"}',
        "<answer>4</answer>",
        "I said: Here is my thought process: no.",
    ],
)
def test_any_other_text_is_saved_as_it_is(text):
    assert thoughts.without_a_thought(text) == text
