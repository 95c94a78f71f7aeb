import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Scoring, Settings
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.scorers import make_scorer


def score(name, output, gold, **options):
    record = Record("1", "?", gold, fields={"also": "kitten"})
    return tuple(make_scorer(name, Settings(scoring=Scoring(**options))).score(output, record))


@pytest.mark.parametrize(
    ("name", "output", "gold", "expected"),
    [
        ("numeric", "It is $1,600.00", "so\n#### 1,600", ("1600", True)),
        ("numeric", "-200", "200", ("-200", False)),
        ("numeric", "no idea", "200", (None, False)),
        ("numeric", "7", None, ("7", None)),
        ("exact", "<think>hm</think> Paris\n", "Paris", ("Paris", True)),
        ("exact", "paris", "Paris", ("paris", False)),
        ("json", '```json\n{"b": 1, "a": 2}\n```', '{"a":2, "b":1}', ('{"a":2,"b":1}', True)),
        ("json", '{"a": [200.0, 2e1]}', '{"a": [200, 20]}', ('{"a":[200,20]}', True)),
        ("json", '{"a": "<think>"}', '{"a": "<think>"}', ('{"a":"<think>"}', True)),
        ("json", '{"a": 1}', '{"a": true}', ('{"a":1}', False)),
        ("json", '{"a": ', None, (None, None)),
        ("lm-eval-strict", "#### 1,600.", "so #### 1,600", ("1600", True)),
        ("lm-eval-strict", "It is 16", "#### 16", (None, False)),
        ("lm-eval-flexible", "3 of them cost $16.", "#### 16", ("16", True)),
        ("lm-eval-flexible", "It costs $16.00", "#### 16", ("16.00", False)),
        ("math", "So $\\boxed{9\\pi}$.", "\\pi \\cdot 3^2", ("9\\pi", True)),
        ("math", "\\boxed{(3,1)}", "(1,3)", ("(3,1)", False)),
        ("math", "It is 0.5", "Halve it: $\\boxed{\\frac{1}{2}}$.", ("0.5", True)),
        ("math", "<think>\\boxed{2}", "2", (None, False)),
        ("math", "\\boxed{x+1}", None, ("x+1", None)),
    ],
)
def test_built_in_rules(name, output, gold, expected):
    assert score(name, output, gold) == expected


def test_a_pattern_takes_the_first_group_of_its_last_match():
    assert score("regex", "Not (A), but (C).", "C", pattern=r"\(([A-D])\)") == ("C", True)


def test_a_schema_decides_what_is_readable(tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "object", "required": ["label"]}')
    assert score("json", '{"label": 1}', None, schema=str(schema))[0]
    assert score("json", '{"other": 1}', None, schema=str(schema))[0] is None


def test_the_scorer_validates_as_the_reader_of_replies_does(tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"multipleOf": 0.01}')
    assert score("json", "19.99", None, schema=str(schema))[0]
    assert score("json", "19.995", None, schema=str(schema))[0] is None


@pytest.mark.parametrize("target", ["labels.json", "#/$defs/labels"])
def test_a_schema_that_refers_to_nothing_is_an_input_error(tmp_path, target):
    schema = tmp_path / "schema.json"
    schema.write_text(f'{{"properties": {{"label": {{"$ref": "{target}"}}}}}}')
    with pytest.raises(InputError, match=r"leads nowhere: .*labels"):
        score("json", '{"label": 1}', None, schema=str(schema))


def test_a_users_function_must_say_true_or_false(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "def ends(o, a):\n    return o.endswith(a)\ndef vague(o, a):\n    return 'wrong'\n"
    (tmp_path / "own_scorers.py").write_text(code + "def names(o, a):\n    return a in o\n")
    assert score("own_scorers:ends", "a cat", "cat") == ("a cat", True)
    assert score("own_scorers:names", "<think>A cat?</think> A dog.", "cat") == ("A dog.", False)
    with pytest.raises(InputError, match="returned 'wrong'"):
        score("own_scorers:vague", "a cat", "cat")


RECORD_SCORERS = """
def either(output, answer, record):
    return output in (answer, record.fields["also"])

def misnamed(output, record):
    return output == record
"""


def test_a_users_function_can_ask_for_the_whole_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "record_scorers.py").write_text(RECORD_SCORERS)
    assert score("record_scorers:either", "kitten", "cat") == ("kitten", True)
    assert score("record_scorers:either", "dog", "cat") == ("dog", False)
    assert score("record_scorers:misnamed", "cat", "cat") == ("cat", True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("numerik", {}, "Did you mean numeric"),
        ("regex", {}, "needs scoring.pattern"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("exact", {"pattern": "x"}, 'is for scorer = "regex"'),
        ("nowhere:score", {}, "No module named"),
        ("os:getcwd", {}, "takes .output, answer."),
    ],
)
def test_a_scorer_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        make_scorer(name, Settings(scoring=Scoring(**options)))
