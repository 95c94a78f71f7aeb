"""Every way in which servers stream, sent byte for byte over a real socket."""

import asyncio
import json
import os
import ssl

import pytest
import trustme
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from pytest_batchgpu.engines.http import bulk
from pytest_batchgpu.engines.http.endpoint import Endpoint
from pytest_batchgpu.engines.http.stream import assemble
from pytest_batchgpu.engines.openai import OpenAIEngine
from pytest_batchgpu.engines.protocol import Completion
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.table import CHAT
from pytest_batchgpu.settings.schema import Settings

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"
PAUSE = 0.2


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, usage=None, **fields):
    return event(
        {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}], "usage": usage}
    )


def usage(tokens):
    return {"prompt_tokens": 3, "completion_tokens": tokens}


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


BODY = delta(content="caf\u00e9\u2028") + delta(content="18", finish="stop")
TEXT = "caf\u00e9\u202818"


def decode(pieces, stamps, started):
    return Completion.of(Request(CHAT.path, {}), assemble(pieces, stamps, started, chat=True))


def complete(pieces, *, tls=None, look_s=None, progress=None, **settings):
    """A number among the pieces is a pause. The engine's progress is read every ``look_s``."""

    async def handle(reader, writer):
        await reader.readuntil(b"}}")
        try:
            for piece in pieces:
                writer.write(piece if isinstance(piece, bytes) else b"")
                await writer.drain()
                await asyncio.sleep(0.001 if isinstance(piece, bytes) else piece)
        except (ConnectionError, RuntimeError):
            pass
        finally:
            writer.close()

    async def main():
        server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
        url = f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        engine = OpenAIEngine(Settings(**settings), Endpoint(url, None))
        try:
            answer = asyncio.create_task(engine.complete({"messages": [], "max_tokens": 8}))
            while not (await asyncio.wait([answer], timeout=look_s))[0]:
                progress.append(engine.progress)
            return answer.result()
        finally:
            server.close()

    return uvloop.run(main())


SAME_TEXT = {
    "plain": [HEAD, BODY, DONE],
    "chunked": [CHUNKED, chunk(BODY[:20]), chunk(BODY[20:] + DONE), chunk(b"")],
    "CRLF": [HEAD, (BODY + DONE).replace(b"\n", b"\r\n")],
    "CR": [HEAD, (BODY + DONE).replace(b"\n", b"\r")],
    "no space": [HEAD, (BODY + DONE).replace(b"data: ", b"data:")],
    "a byte at a time": [HEAD, *(bytes([byte]) for byte in BODY + DONE)],
    "no [DONE]": [HEAD, BODY],
    "left open after [DONE]": [HEAD, BODY + DONE, 30],
    "comments and a mark": [HEAD, b"\xef\xbb\xbf: ping\n\nevent: ping\ndata: x\n\nid: 1\n", BODY],
    "data over two lines": [HEAD, BODY.replace(b'"choices":', b'\ndata: "choices":')],
    "100 Continue": [b"HTTP/1.1 100 Continue\r\n\r\n", HEAD, BODY],
    "not streamed": [
        HEAD,
        json.dumps({"choices": [{"message": {"content": TEXT}, "finish_reason": "stop"}]}).encode(),
    ],
}


@pytest.mark.parametrize("pieces", SAME_TEXT.values(), ids=SAME_TEXT)
def test_the_same_text(pieces):
    result = complete(pieces, request_timeout=20)
    assert (result.text, result.error, result.finish_reason) == (TEXT, None, "stop")


FAILED = {
    "error event": ([HEAD, BODY, event({"error": {"message": "boom"}}), DONE], "boom"),
    "vLLM's flat error": ([HEAD, event({"object": "error", "message": "boom"}), DONE], "boom"),
    "named error event": ([HEAD, b"event: error\ndata: boom\n\n", BODY], "boom"),
    "clean close": ([HEAD, delta(content="18")], "before any finish reason"),
    "[DONE] alone": ([HEAD, delta(content="18"), DONE], "before any finish reason"),
    "half an event": ([HEAD, BODY[:-1]], "before any finish reason"),
    "cut chunks": ([CHUNKED, chunk(BODY)], "connection closed"),
    "aborted": ([HEAD, delta(content="18", finish="abort"), DONE], "reason abort"),
    "broken JSON": ([HEAD, b'data: {"choices": [\n\n', BODY], "unreadable event"),
    "broken UTF-8": ([HEAD, BODY.replace(b"\xc3", b"\xff")], "unreadable event"),
    "no reply": ([], "connection closed"),
    "not HTTP": ([b"SSH-2.0\r\n"], "not HTTP"),
    "status": ([b'HTTP/1.1 400 Bad\r\n\r\n{"detail": "too long"}'], "HTTP 400: too long"),
    "endless": ([HEAD, *[delta(content="x" * 2**16)] * 100], "over the limit"),
}


@pytest.mark.parametrize(("pieces", "why"), FAILED.values(), ids=FAILED)
def test_a_failed_request(pieces, why):
    result = complete(pieces)
    assert why in result.error
    assert result.latency_s > 0


def test_a_stream_that_never_ends_fails_at_the_time_limit():
    assert (
        "no complete response"
        in complete([HEAD, *[b": ping\n\n", 0.05] * 600], request_timeout=0.3).error
    )


def test_a_role_is_not_the_first_token():
    assert complete([HEAD, delta(role="assistant", content=""), PAUSE, BODY]).ttft_s > PAUSE * 0.9


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_the_first_token_but_not_the_answer(field):
    result = decode([delta(**{field: "hmm, 7"}), BODY], [11.0, 12.0], started=10.0)
    assert (result.ttft_s, result.text) == (1.0, TEXT)


@pytest.mark.parametrize(
    ("pieces", "tokens"),
    [
        ([BODY, event({"choices": [], "usage": usage(7)})], 7),
        (
            [
                delta(content="a b c", usage=usage(3)),
                delta(content="d", finish="stop", usage=usage(4)),
            ],
            4,
        ),
        ([BODY], None),
    ],
    ids=["own chunk", "every chunk", "never"],
)
def test_tokens_come_from_usage_and_never_from_chunks(pieces, tokens):
    assert complete([HEAD, *pieces, DONE]).output_tokens == tokens


CLOSING = CHUNKED.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")
WORDS = [chunk(delta(content=f"{n} ")) for n in range(300)]
ENDING = chunk(delta(finish="stop") + DONE)


each_server = pytest.mark.parametrize("head", [CLOSING, CHUNKED], ids=["closes", "stays open"])
UNDER_WAY = [*WORDS[:100], 0.6, *WORDS[100:]]


@each_server
def test_a_long_stream_is_read_in_bulk(monkeypatch, head):
    reads, read = [], os.read
    monkeypatch.setattr(os, "read", lambda *where: reads.append(where) or read(*where))
    result = complete([head, *UNDER_WAY, ENDING], look_s=0.02, progress=[])
    assert (result.text.split(), result.error) == ([str(n) for n in range(300)], None)
    assert reads
    assert result.ttft_s < result.latency_s / 2


@each_server
@pytest.mark.parametrize(
    ("ending", "error"),
    [([ENDING, 600], None), ([], "the connection closed before the response was complete")],
    ids=["left open", "cut"],
)
def test_a_stream_that_is_read_in_bulk_ends_as_any_other(head, ending, error):
    result = complete([head, *UNDER_WAY, *ending], look_s=0.02, progress=[], request_timeout=20)
    assert (len(result.text.split()), result.error) == (300, error)


@pytest.mark.parametrize(
    "pieces",
    [
        [CLOSING, WORDS[0], 1, ENDING],
        [CHUNKED, WORDS[0], 1, ENDING, 600],
        [CHUNKED, WORDS[0], 1, chunk(delta(finish="stop")), chunk(b""), 600],
        [HEAD, delta(content="0 "), 1, delta(finish="stop")],
    ],
    ids=["a close", "[DONE]", "the last chunk", "an unannounced close"],
)
def test_the_end_of_a_stream_is_seen_without_waiting_for_the_next_read(monkeypatch, pieces):
    monkeypatch.setattr(bulk, "_read", lambda *_: None)
    result = complete(pieces, look_s=0.02, progress=[], request_timeout=20)
    assert (result.text, result.error) == ("0 ", None)


@each_server
def test_a_stream_that_is_read_in_bulk_shows_its_progress_and_its_stall(head):
    progress = []
    complete([head, *[WORDS[0], 0.05] * 25, 1, ENDING], look_s=0.02, progress=progress)
    assert progress[-1] > 15
    assert progress[-1] == progress[-5]


def test_tls_is_verified(monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    assert "CERTIFICATE_VERIFY_FAILED" in complete([HEAD, BODY], tls=context).error
    with authority.cert_pem.tempfile() as file:
        monkeypatch.setenv("SSL_CERT_FILE", file)
        assert complete([HEAD, BODY, DONE], tls=context).text == TEXT
        long = complete([CLOSING, *UNDER_WAY, ENDING], tls=context, look_s=0.02, progress=[])
        assert (len(long.text.split()), long.error) == (300, None)


@given(st.lists(st.text(), min_size=1), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data())
def test_any_text_survives_any_split(words, newline, data):
    body = (b"".join(delta(content=word) for word in words) + delta(finish="stop")).replace(
        b"\n", newline
    )
    cut = data.draw(st.integers(0, len(body)))
    result = decode([body[:cut], body[cut:]], [1.0, 2.0], 0.0)
    text = "".join(words)
    assert (result.text, result.error) == (text, None if text.strip() else "the answer is empty")


@given(
    st.lists(
        st.sampled_from(
            [
                b"data:",
                b"\n",
                b"\r",
                b"{",
                b"}",
                b"[",
                b"\xff",
                b"null",
                b"event:error",
                DONE,
                delta(content="x"),
            ]
        )
    )
)
def test_no_stream_without_a_finish_reason_passes(pieces):
    assert decode(pieces, [1.0] * len(pieces), 0.0).error
