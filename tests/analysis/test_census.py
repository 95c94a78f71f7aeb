"""What answers show by themselves."""

import json

import pytest

from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.analysis.flaws import marks_of
from pytest_batchgpu.routes.answer import Choice
from pytest_batchgpu.settings.schema import Limits
from tests.support import read_jsonl

STORY = "The night porter found a key under the mat and told nobody, though the river was rising. "
CHORUS = "Row, row, row your boat, gently down the stream.\n"


def flaw(text, prompt="Go on.", ending="stop"):
    return marks_of({}, prompt, [Choice(text, finish_reason=ending)]).flaw


def faults(texts, limits=None, prompt="Question {}", request=None, model=lambda _: None):
    census = Census()
    for n, text in enumerate(texts):
        choices = [Choice(each) for each in ([text] if isinstance(text, str) else text)]
        census.look_at(str(n), request or {}, prompt.format(n, n // 2), choices, model(n))
    return " ".join(census.faults(limits or Limits()))


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("!" * 200, "stop"),
        ("the " * 60, "stop"),
        ("So she has 16 eggs left. " * 80, "stop"),
        ("0" * 400, "stop"),
        (STORY + "and so on " * 40, "stop"),
        ((STORY * 6)[:-17], "length"),
        ('{"name": "Ada"' + "\n" * 100, "length"),
        ('{"note": "' + "very " * 80 + '"}', "stop"),
        ("0." + "3" * 300, "length"),
        ("好的" * 150, "stop"),
    ],
)
def test_loops(text, ending):
    assert flaw(text, ending=ending) == "a loop"


@pytest.mark.parametrize(
    "text",
    [
        "billing",
        "B-PER I-PER " + "O " * 34,
        "negative\n" * 12,
        "| a | b |\n" + "| - | - |\n" * 40,
        json.dumps([0] * 200),
        json.dumps([{"found": False}] * 30),
        "def f():\n" + "".join(f"    assert g({n}) == {n}\n" for n in range(60)),
        STORY + CHORUS * 4,
        STORY * 2 + "\n" + "-" * 80,
    ],
)
def test_text_that_rightly_repeats(text):
    assert flaw(text) is None


def test_what_the_prompt_has_is_no_flaw():
    assert flaw(CHORUS * 12) == "a loop"
    assert flaw(CHORUS * 12, f"Mend the spelling: {CHORUS * 12}") is None
    assert flaw("caf\ufffd au lait") == "broken characters"
    assert flaw("caf\ufffd au lait", "Translate: caf\ufffd") is None
    assert flaw("The cut split this \ufffd", ending="length") is None


def test_no_real_set_of_outputs_fails(data):
    files = sorted((data / "outputs").glob("*.jsonl"))
    assert [faults(row["output"] for row in read_jsonl(file)) for file in files] == [""] * 5


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (STORY, "one and the same long text"),
        ("I'm sorry, but I can't help with request {}.", "a refusal"),
        ("I cannot help with that.", "a refusal"),
        ("[ERROR] The upstream model is overloaded. Try again later.", "same long text"),
        ("Error: the model could not be found on this server.", "same long text"),
        ("I cannot answer that: no relevant passage was found.", ""),
        ("billing", ""),
        ('{{"entities": [], "language": "en", "needs_review": false}}', ""),
        ("No relevant passage was found in the given document.", ""),
        ("Der Text enthält dazu leider keinerlei Angaben.", ""),
    ],
)
def test_one_answer_for_most_prompts(text, why):
    prompt = 'If it is not there, say "Der Text enthält dazu leider keinerlei Angaben." {}'
    texts = [text.format(n) if n % 4 else f"Answer {n}" for n in range(40)]
    found = faults(texts, prompt=prompt)
    assert (why in found, bool(found)) == (True, bool(why))
    assert not faults(texts, Limits(max_same_answer=1), prompt)


def test_prompts_that_differ_only_in_their_images_are_different():
    census = Census()
    for n in range(20):
        request = {"messages": [{"role": "user", "content": [{"image_url": {"url": str(n)}}]}]}
        census.look_at(str(n), request, "Describe it.", [Choice("I cannot help with that.")], None)
    assert "a refusal" in census.faults(Limits())[0]


def test_the_spaces_in_json_make_no_other_answer():
    census = Census()
    for n in range(4):
        answer = Choice(json.dumps({"team": "billing"}, indent=n))
        census.look_at(str(n), {}, f"Ticket {n}", [answer], None)
    assert census.commonest_share == 1


def test_one_prompt_may_always_get_one_answer():
    assert not faults([STORY] * 40, prompt="The same.")


@pytest.mark.parametrize(("temperature", "fails"), [(1, True), (None, True), (0, False)])
def test_samples_that_are_all_the_same(temperature, fails):
    request = {"n": 3, "temperature": temperature}
    copies = [[f"{n} {STORY * 2}"] * 3 for n in range(20)]
    assert ("identical" in faults(copies, request=request)) == fails
    assert not faults([[f"{n} {k} {STORY * 2}" for k in "ab"] for n in range(20)], request=request)


@pytest.mark.parametrize(("text", "fails"), [("{1} {2}", True), ("{0} {2}", False), ("yes", False)])
def test_an_adapter_that_answers_as_its_base(text, fails):
    texts = [text.format(n, n // 2, STORY) for n in range(40)]
    found = faults(texts, prompt="Question {1}", model=lambda n: ["base", "tuned"][n % 2])
    assert ("base and tuned gave identical answers" in found) == fails


def test_a_fault_late_in_a_large_job_is_in_its_sample():
    assert "same long text" in faults(STORY if n > 20_000 else str(n) for n in range(50_000))


@pytest.mark.parametrize(
    ("loops", "limit", "fails"), [(2, None, False), (3, None, True), (1, 0, True), (3, 0.1, False)]
)
def test_a_default_limit_is_not_held_against_one_or_two(loops, limit, fails):
    texts = ["!" * 99 if n < loops else str(n) for n in range(50)]
    assert bool(faults(texts, Limits(max_bad_records=limit))) == fails
