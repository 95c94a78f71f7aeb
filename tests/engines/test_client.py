"""The client with kept connections, against servers that speak raw HTTP on loopback."""

import asyncio
import contextlib

import pytest
import uvloop

from pytest_batchgpu.engines.http.client import Client
from pytest_batchgpu.engines.http.endpoint import Endpoint

LARGE = b"x" * 3 * 2**20


def ok(body=b"{}", headers=b""):
    return b"HTTP/1.1 200 OK\r\n%sContent-Length: %d\r\n\r\n%s" % (headers, len(body), body)


def exchange(replies, *, then=None, at_once=1, path="/v1/completions"):
    """Return the replies to one request for each of ``replies``, and each connection's requests."""
    connections, left = [], list(replies)

    async def serve(reader, writer):
        connections.append(heads := [])
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n{}"))
                writer.write(left.pop(0))
                await writer.drain()
                if then == "closes":
                    return
                if then:
                    await asyncio.sleep(0.01)
                    writer.write(then)

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            client = Client(Endpoint(f"http://127.0.0.1:{port}", None))
            how = {"keep_alive": True, "timeout_s": 30, "max_bytes": 2**25}
            found = []
            for _ in range(len(replies) // at_once):
                found += await asyncio.gather(
                    *(client.fetch(path, b"{}", **how) for _ in range(at_once))
                )
                await asyncio.sleep(0.2 if then else 0)
            client.close()
            return found

    return uvloop.run(main()), connections


def test_one_connection_carries_one_request_after_another():
    replies, connections = exchange([ok(b"1"), ok(LARGE), ok(b"3")])
    assert [reply.body for reply in replies] == [b"1", LARGE, b"3"]
    assert len(connections) == 1


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (ok(b"1", b"Connection: close\r\n"), None),
        (b"HTTP/1.0 200 OK\r\n\r\n1", "closes"),
        (ok(b"1"), "closes"),
        (ok(b"1"), ok(b"stray")),
        (ok(b"1") + ok(b"stray"), None),
        (ok(b"1") + b"HTTP/1.1 200", None),
    ],
    ids=["it says so", "unframed", "it closes", "a stray reply", "two replies", "half a second"],
)
def test_a_connection_that_cannot_be_trusted_is_not_used_again(first, then):
    replies, connections = exchange([first, ok(b"2")], then=then)
    assert ([reply.body for reply in replies], len(connections)) == ([b"1", b"2"], 2)


def test_more_large_replies_than_are_read_at_once_all_arrive():
    replies, _ = exchange([ok(LARGE)] * 9, at_once=9)
    assert [reply.body == LARGE for reply in replies] == [True] * 9


def test_a_reply_that_is_cut_short_is_no_reply():
    [reply], _ = exchange([ok(b"12345")[:-2]], then="closes")
    assert "closed before" in reply.failure


def test_a_path_from_a_file_cannot_add_a_header():
    _, [[head]] = exchange([ok()], path="/v1/a b\r\nX-Own: 1")
    assert head.startswith(b"POST /v1/a%20b%0D%0AX-Own:%201 HTTP/1.1\r\n")
