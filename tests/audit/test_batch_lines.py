"""The audit's shortcut never disagrees with its general rules."""

import itertools
import json

from pytest_batchgpu.audit.outputs import OutputReader, chat_line

MESSAGE = {"role": "assistant", "content": "7", "tool_calls": [], "function_call": None}
CHOICE = {"index": 0, "message": MESSAGE, "finish_reason": "stop", "text": None}
BODY = {"object": "chat.completion", "choices": [CHOICE], "error": None, "usage": {}}
LINE = {
    "id": "b1",
    "custom_id": "r1",
    "response": {"status_code": 200, "body": BODY},
    "error": None,
}
VALUES = [
    None,
    "",
    " ",
    " r2 ",
    "length",
    "error",
    "response",
    0,
    500,
    True,
    [],
    [{}],
    {},
    {"a": 1},
]


def variations(value):
    """Yield copies with one part replaced, removed or added."""
    yield from VALUES
    if isinstance(value, list):
        yield from ([*value, each] for each in VALUES)
        yield from ([changed] for each in value for changed in variations(each))
    if isinstance(value, dict):
        for name in value:
            yield {key: each for key, each in value.items() if key != name}
            yield from (value | {name: changed} for changed in variations(value[name]))
        added = itertools.product(["status", "finish_reason", "Error", "success"], VALUES)
        yield from (value | {name: each} for name, each in added)


def test_it_gives_each_variation_of_a_line_the_state_that_the_rules_give(tmp_path):
    lines = [json.dumps(each) for each in [LINE, *variations(LINE)]]
    (file := tmp_path / "out.jsonl").write_text("\n".join(lines))
    slow, quick = (
        [(each.id, each.state) for each in OutputReader(None).read(file, states_only=states_only)]
        for states_only in (False, True)
    )
    assert quick == slow
    assert 100 < sum(chat_line("", line) is not None for line in lines) < len(lines) - 100
