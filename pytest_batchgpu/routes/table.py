"""The table of routes."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_batchgpu.routes import chat, responses, vectors
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Body, Request
from pytest_batchgpu.routes.payload import Payload, items_in


@dataclass(frozen=True, eq=False)
class Route:
    path: str
    decode: Callable[[Body, Payload], Answer]
    """Takes a request and its whole reply. Raises ValueError if that is in another format."""
    tiny_request: Body
    """The least that a working server answers."""
    limit_field: str | None = None
    """What its requests call ``max_tokens``. A route without one writes no tokens."""
    least_limit: int = 1
    """The smallest such limit that servers accept."""
    streams: bool = False
    """A stage streams it, and so has its time to the first token, and its token ids."""
    other_paths: tuple[str, ...] = ()


_HELLO = [{"role": "user", "content": "Hi"}]
CHAT = Route(
    "/v1/chat/completions",
    chat.decode,
    {"messages": _HELLO, "max_tokens": 1},
    "max_tokens",
    streams=True,
)
COMPLETIONS = Route(
    "/v1/completions", chat.decode, {"prompt": "Hi", "max_tokens": 1}, "max_tokens", streams=True
)
RESPONSES = Route(
    "/v1/responses",
    responses.decode,
    {"input": "Hi", "max_output_tokens": 16},
    "max_output_tokens",
    least_limit=16,
)
EMBEDDINGS = Route("/v1/embeddings", vectors.decode_embeddings, {"input": "Hi"})
SCORE = Route("/v1/score", vectors.decode_scores, {"text_1": "Hi", "text_2": "Hi"})
RERANK = Route(
    "/v1/rerank",
    vectors.decode_ranking,
    {"query": "Hi", "documents": ["Hi"]},
    other_paths=("/v2/rerank",),
)

ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, SCORE, RERANK)}
_BY_ANY_PATH = {  # Azure and vLLM also write the paths without /v1.
    path: route
    for route in ROUTES.values()
    for path in (route.path, route.path.removeprefix("/v1"), *route.other_paths)
}


def route_at(path: object) -> Route | None:
    return _BY_ANY_PATH.get(str(path))


def streams_at(path: str) -> bool:
    route = route_at(path)
    return route is not None and route.streams


def route_of(body: Body) -> Route:
    if "url" not in body:
        return CHAT if "messages" in body else COMPLETIONS
    if (route := route_at(body["url"])) is None:
        raise ValueError(f"the url {body['url']!r} is not one of {', '.join(ROUTES)}")
    return route


def request_for(body: Body, *, timed: bool = False) -> Request:
    return Request(route_of(body).path, without_url(body), timed)


def for_route(body: Body, route: Route) -> Body:
    """Return a body for which ``route_of`` gives ``route``."""
    plain = without_url(body)
    return plain if route_of(plain) is route else plain | {"url": route.path}


def without_url(body: Body) -> Body:
    return {name: value for name, value in body.items() if name != "url"}


def route_that_gave(reply: Payload) -> Route | None:
    if reply.choices is not None:
        return CHAT
    if reply.kind == "response":
        return RESPONSES
    try:
        data = items_in(reply.data)
        results = items_in(reply.results)
    except ValueError:
        return None
    match reply.kind, data, results:
        case (_, [{"embedding": _}, *_], _) | ("list", [], _):
            return EMBEDDINGS
        case (_, [{"object": "score"}, *_], _) | ("scoring", _, _):
            return SCORE
        case _, _, [{"relevance_score": _} | {"score": _, "index": _}, *_]:
            return RERANK
    return None
