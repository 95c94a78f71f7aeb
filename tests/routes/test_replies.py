"""Which replies are answers."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_batchgpu.engines.http.responses import as_events
from pytest_batchgpu.engines.http.stream import assemble
from pytest_batchgpu.routes.answer import text_of
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.routes.sketch import sketch_in
from pytest_batchgpu.routes.table import CHAT, EMBEDDINGS, RERANK, RESPONSES, ROUTES, SCORE

CITY = {"type": "object", "required": ["city"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "go", "parameters": CITY}}]}
JSON = {"response_format": {"type": "json_object"}}
PARTS = [{"type": "thinking", "thinking": [{"text": "Hm"}]}, {"type": "text", "text": "4"}]


def read_reply(route, request, reply):
    return read(
        Request(route.path if route else "", request), Reply(200, json.dumps(reply).encode())
    )


def said(*contents, finish="stop", **message):
    messages = [{"content": content, **message} for content in contents or [None]]
    choices = [{"index": n, "message": m, "finish_reason": finish} for n, m in enumerate(messages)]
    return {"choices": choices}


def calls(*pairs, finish="stop"):
    made = [{"function": {"name": name, "arguments": given}} for name, given in pairs]
    return said(finish=finish, tool_calls=made)


def fitting(**schema):
    return {"response_format": {"json_schema": {"schema": schema}}}


def embedded(*rows):
    return {"data": [{"index": n, "embedding": row} for n, row in enumerate(rows)]}


@pytest.mark.parametrize(
    ("request_", "reply", "fault"),
    [
        ({}, said(PARTS), None),
        ({}, said(PARTS[:1]), "is empty"),
        ({}, said("Well", finish="content_filter"), "content_filter"),
        ({"n": 2}, said("A", " "), "is empty"),
        ({"n": 2}, said("A"), "1 of 2 choices"),
        (TOOLS, said("No need."), None),
        (TOOLS | {"tool_choice": "required"}, said("No need."), "calls no tool"),
        (TOOLS, calls(("go", '{"city": 1}'), ("go", {"city": 2})), None),
        (TOOLS, calls(("go", '{"city": 1}'), ("fly", "{}")), "does not offer"),
        (TOOLS, calls(("go", '{"city": 1}'), finish="length"), "may be incomplete"),
        ({"prompt": ["a", "b"]}, said("A"), "1 of 2 choices"),
        ({"prompt": [1, 2]}, said("A"), None),
        (TOOLS, calls(("go", "")), "'city' is a required"),
        (TOOLS, calls(("go", '{"city": ')), "not valid JSON"),
        (TOOLS | {"tool_choice": "none"}, calls(("go", '{"city": 1}')), "does not offer"),
        (JSON, calls(("go", "{}")), "does not offer"),
        ({}, calls(("", "")), "does not offer"),
        ({"structured_outputs": {"json": json.dumps(CITY)}}, said("{}"), "'city' is a required"),
        (JSON, said('{"tip": "Use <think> tags"}'), None),
        (fitting(multipleOf=0.01), said("19.99"), None),
        (fitting(multipleOf=0.01), said("19.995"), "not a multiple"),
        (fitting(type="string", nullable=True), said("null"), None),
        (fitting(type="string", pattern="\\p{L}"), said('"a"'), None),
        (fitting(type="dict"), said("{"), "not valid JSON"),
        (JSON, said("<think>So</think> {}"), None),
        (JSON, said('{"a": ', finish="length"), "cut off: raise max_tokens"),
        (fitting(type="integer"), said("200.0"), None),
        (TOOLS, said("I will call it.", finish="tool_calls"), "holds no call"),
        ({}, said("<think>So</think>\n\n"), "only a thought"),
        ({}, said("So</think>"), "only a thought"),
        ({}, said("<think>So", finish="length"), "only a thought: raise max_tokens"),
        ({}, said("", reasoning_content="So"), "is empty"),
        *(({}, said("A", finish=r), None) for r in ("eos_token", "end_turn", "STOP", "max_tokens")),
        *(({}, said("A", finish=r), f"reason {r}") for r in ("abort", "error", "safety", "new")),
    ],
)
def test_a_chat_is_read_alike_whole_and_streamed(request_, reply, fault):
    found = read_reply(CHAT, request_, reply)
    assert found.fault is None if fault is None else fault in found.fault
    events = as_events(json.dumps(reply).encode(), include_usage=True)
    streamed = read(Request(CHAT.path, request_), assemble(events, [0] * len(events), 0, chat=True))
    assert (streamed.choices, streamed.fault) == (found.choices, found.fault)


LABELS, DIGITS = ["yes", "no"], r"\d{3}"


@pytest.mark.parametrize(
    ("request_", "fits", "misfit"),
    [
        (fitting(**CITY), '{"city": 1}', "{}"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, '{"city": 1}', "{}"),
        ({"response_format": {"type": "regex", "value": DIGITS}}, "123", "1234"),
        ({"structured_outputs": {"json": CITY}}, '{"city": 1}', "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}", "Sure: {}"),
        ({"structured_outputs": {"choice": LABELS}}, "<think>Hm</think> no\n", "Yes, it is."),
        ({"structured_outputs": {"regex": DIGITS}}, "123", "It is 123"),
        ({"guided_json": json.dumps(CITY)}, '{"city": 1}', "{}"),
        ({"guided_choice": LABELS}, "yes", "maybe"),
        ({"guided_regex": DIGITS}, "123", "12"),
        ({"guided_regex": r"A.+\W"}, "A\ncaf\u00e9", "A\ncafe"),
        ({"json_schema": CITY}, '{"city": 1}', "{}"),
        ({"nvext": {"guided_choice": LABELS}}, "yes", "maybe"),
        ({"extra_body": {"guided_json": CITY}}, '{"city": 1}', "{}"),
    ],
)
def test_a_constraint_holds_however_it_is_spelt(request_, fits, misfit):
    assert read_reply(CHAT, request_, said(fits)).fault is None
    assert read_reply(CHAT, request_, said(misfit)).fault


def test_only_a_cut_breaks_a_grammar():
    request = {"guided_grammar": 'root ::= "(" root ")" | "x"'}
    assert read_reply(CHAT, request, said("(x)")).fault is None
    assert "cut off" in read_reply(CHAT, request, said("((x", finish="length")).fault


@pytest.mark.parametrize(
    ("written", "stop", "cut_off"),
    [(8, {}, True), (7, {}, False), (9, {}, False), (8, {"stop_reason": None}, False)],
)
def test_a_chat_that_used_its_whole_limit_is_cut_off_unless_its_stop_is_named(
    written, stop, cut_off
):
    reply = said("A") | {"usage": {"completion_tokens": written}}
    reply["choices"][0] |= stop
    assert read_reply(CHAT, {"max_tokens": 8}, reply).is_cut_off == cut_off


def test_a_completed_response_that_used_its_whole_limit_is_incomplete():
    message = {"type": "message", "content": [{"type": "output_text", "text": "It began"}]}
    reply = {"status": "completed", "output": [message], "usage": {"output_tokens": 8}}
    assert read_reply(RESPONSES, {"max_output_tokens": 9}, reply).fault is None
    assert "cut off" in read_reply(RESPONSES, {"max_output_tokens": 8}, reply).fault


PROSE = "The parcel came two days late, and its box was wet. " * 200


@pytest.mark.parametrize(
    ("text", "fields", "usage", "shortened"),
    [
        (PROSE, {}, {"prompt_tokens": 2600}, False),
        (PROSE, {}, {"prompt_tokens": 1024}, True),
        (PROSE, {}, {"prompt_tokens": 25}, True),
        (PROSE, {}, {"prompt_tokens": 0}, False),
        (PROSE, {}, {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 2595}}, False),
        (PROSE, {"truncate_prompt_tokens": 25}, {"prompt_tokens": 25}, False),
        (f"<think>{PROSE}</think> So.", {}, {"prompt_tokens": 25}, False),
        (("-" * 200 + " " * 200 + "\n") * 50, {}, {"prompt_tokens": 300}, False),
        ("\u4eca\u5929\u5929\u6c14" * 2000, {}, {"prompt_tokens": 2000}, False),
        ("\u4eca\u5929\u5929\u6c14" * 2000, {}, {"prompt_tokens": 512}, True),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else None,
)
def test_a_prompt_that_the_count_of_tokens_cannot_hold(text, fields, usage, shortened):
    request = {"messages": [{"role": "user", "content": text}], **fields}
    fault = read_reply(CHAT, request, said("A") | {"usage": usage}).fault
    assert "cuts long prompts" in fault if shortened else fault is None


@pytest.mark.parametrize(("route", "field"), [(EMBEDDINGS, "embedding"), (SCORE, "score")])
def test_indices_have_to_be_a_permutation(route, field):
    def read_labelled(*pairs):
        data = [{"index": n, field: [x, 1] if route is EMBEDDINGS else x} for n, x in pairs]
        request = {"input": ["a", "b"]} if route is EMBEDDINGS else {"text_2": ["a", "b"]}
        return read_reply(route, request | {"text_1": "q"}, {"data": data})

    in_order, swapped = read_labelled((0, 0.1), (1, 0.9)), read_labelled((1, 0.9), (0, 0.1))
    assert in_order.comparable == swapped.comparable != []
    for indices in [(0, 0), (1, 2), (-1, 0)]:
        assert "ind" in read_labelled(*zip(indices, (0.1, 0.9), strict=True)).fault


def test_tool_calls_are_compared_as_one_object():
    [choice] = read_reply(CHAT, {}, calls(("go", '{"city": "Oslo"}'), ("stop", ""))).choices
    assert json.loads(text_of(choice)) == {
        "name": "go",
        "arguments": {"city": "Oslo"},
        "then": [{"name": "stop", "arguments": {}}],
    }


def test_a_schema_cannot_make_us_open_a_url(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "integer"}')
    assert read_reply(CHAT, fitting(**{"$ref": file.as_uri()}), said("{}")).fault is None


@pytest.mark.parametrize(
    ("request_", "reply", "fault"),
    [
        ({"input": [5, 6, 7]}, embedded([0.1, 0]), None),
        ({"input": ["a", "b"]}, embedded([0.1, 0]), "1 of 2 embeddings"),
        ({"input": "a"}, embedded([[0.1, 0], [0, 0.1]]), None),
        ({}, embedded(), "no embeddings"),
        ({}, embedded([0.1, 0], [0, 0]), "all zeros"),
        ({}, embedded([0.1, 0], [0.1]), "finite"),
        ({}, embedded(["0.1"]), "finite"),
        ({}, embedded(base64.b64encode(np.float32([1, np.nan]).tobytes()).decode()), "finite"),
        ({"dimensions": 3}, embedded([0.1, 0]), "2 dimensions"),
    ],
)
def test_embeddings(request_, reply, fault):
    found = read_reply(EMBEDDINGS, request_, reply).fault
    assert found is None if fault is None else fault in found


@pytest.mark.parametrize(
    ("dtype", "packed"),
    [("fp8_e4m3", "38c0"), ("fp8_e5m2", "3cc0"), ("bfloat16", "803f00c0"), ("float16", "003c00c0")],
)
def test_packed_embeddings(dtype, packed):
    reply = embedded(base64.b64encode(bytes.fromhex(packed)).decode())
    found, plain = (
        read_reply(EMBEDDINGS, {"embed_dtype": dtype}, each) for each in (reply, embedded([1, -2]))
    )
    assert found.comparable == plain.comparable != []


def test_a_search_that_leads_to_no_message_is_no_answer():
    reply = {"object": "response", "status": "completed", "output": [{"type": "web_search_call"}]}
    assert "is empty" in read_reply(None, {}, reply).fault


def test_an_audit_tells_the_route_from_the_reply():
    assert "finite" in read_reply(None, {}, embedded([None])).fault
    assert (
        "status is failed" in read_reply(None, {}, {"object": "response", "status": "failed"}).fault
    )
    assert read_reply(None, {}, {"data": [1], "output": None}).fault is None


def test_a_near_tie_at_the_cut_does_not_change_a_rankings_scores():
    def ranked(*order):
        results = [
            {"index": n, "relevance_score": s} for n, s in zip(order, (0.9, 0.5), strict=True)
        ]
        return read_reply(RERANK, {"documents": [*"abc"], "top_n": 2}, {"results": results})

    assert "repeats a document" in ranked(1, 1).fault
    assert "was not sent" in ranked(1, 7).fault
    assert ranked(1, 0).text == "scores(2x1) [[0.9],[0.5]] best: 1 0"
    assert ranked(1, 2).text == "scores(2x1) [[0.9],[0.5]] best: 1 2"


@pytest.mark.parametrize("size", [64, 384, 4096])
def test_a_sketch_keeps_distances(size):
    vectors = np.random.default_rng(0).normal(0.5, 1, (100, size))
    texts = [read_reply(EMBEDDINGS, {}, embedded(v.tolist())).comparable[0].text for v in vectors]
    sketches = np.array([sketch_in(text).rows[0] for text in texts])
    ratios = np.linalg.norm(np.diff(sketches, axis=0), axis=1)
    ratios /= np.linalg.norm(np.diff(vectors, axis=0), axis=1)
    assert 0.8 < ratios.min() <= ratios.max() < 1.2
    assert max(map(len, texts)) < 2000, "a probe has to hold it whole"


NAMES = (
    "choices message content tool_calls function name arguments data embedding index output type"
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "message", "AAAA"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner)
    ),
)


@given(st.sampled_from([*ROUTES.values()]), ANY_JSON)
def test_any_reply_is_an_answer_or_has_a_fault(route, reply):
    found = read_reply(route, TOOLS | JSON, reply)
    assert found.fault or text_of(found.choices[0]).strip()


def test_sglangs_rankings_and_scores():
    ranked = [{"score": 0.9, "index": 1, "document": "b"}, {"score": 0.2, "index": 0}]
    pair = {"query": "q", "documents": ["a", "b"]}
    for route in (RERANK, None):
        assert read_reply(route, pair, ranked).numbers.rows.tolist() == [[0.2], [0.9]]
    assert "1 of 2" in read_reply(RERANK, pair, ranked[:1]).fault

    items = {"query": "q", "items": ["a", "b"], "label_token_ids": [7, 8]}
    scored = {"object": "scoring", "scores": [[0.1, 0.9], [0.6, 0.4]]}
    for route in (SCORE, None):
        assert read_reply(route, items, scored).numbers.rows.tolist() == scored["scores"]
    assert "1 of 2" in read_reply(SCORE, items, {"scores": [[0.1, 0.9]]}).fault
