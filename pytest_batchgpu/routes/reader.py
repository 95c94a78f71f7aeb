"""The one reader of replies. Stages, fixtures, the crash test, ``run`` and ``audit`` all use it."""

import functools

import msgspec
from msgspec import UNSET

from pytest_batchgpu.routes import endings
from pytest_batchgpu.routes.answer import CUT_OFF, Answer
from pytest_batchgpu.routes.choices import BECAUSE_OF_A_CUT, fault_in
from pytest_batchgpu.routes.exchange import Body, Reply, Request, error_message, excerpt
from pytest_batchgpu.routes.models import ModelName
from pytest_batchgpu.routes.payload import Payload, decode_payload
from pytest_batchgpu.routes.requests import token_limit
from pytest_batchgpu.routes.shortening import shortening
from pytest_batchgpu.routes.table import RESPONSES, Route, route_at, route_that_gave
from pytest_batchgpu.settings.secrets import HOW_TO_GIVE_A_KEY
from pytest_batchgpu.text import one_line

_shown_name = functools.lru_cache(maxsize=64)(one_line)


def read(request: Request, reply: Reply, model: ModelName | None = None) -> Answer:
    """Return what a reply holds, with a ``fault`` unless it answers the request.

    With ``model``, it also has to be from that model. If the request's path is not in the table
    of routes, the reply's own form tells how to read it, and JSON of no known form is an answer.
    """
    if reply.status not in (0, 200):
        return Answer(fault=reply.failure or _refusal(reply))
    route = route_at(reply.path or request.path)
    try:
        payload = decode_payload(reply.body)
        route = route or route_that_gave(payload)
        answer = _decode(route, request.body, payload)
    except (ValueError, RecursionError) as error:
        if route is None and isinstance(error, msgspec.ValidationError) and reply.body != b"null":
            return Answer(model_ran=True)
        return Answer(fault=reply.failure or _unreadable(reply, error))

    if reply.failure or payload.error or payload.kind == "error":
        answer.fault = reply.failure or f"the server sent an error: {error_message(reply.body)}"
    elif model and answer.model and not model.accepts(answer.model):
        answer.fault = model.objection(answer.model)
    if answer.fault:
        return answer
    if route is None:
        answer.model_ran = True
        return answer
    set_fault(request.body, answer)
    if answer.model_ran and (counted := _prompt_tokens_read(payload, answer)):
        answer.fault = shortening(request.body, counted) or answer.fault
    if route is RESPONSES and answer.is_cut_off and not answer.fault:
        answer.fault = f"the response is incomplete{BECAUSE_OF_A_CUT}"
    return answer


def set_fault(request: Body, answer: Answer) -> None:
    """Fill in the ``fault`` of an answer that is already decoded, such as another vendor's."""
    for choice in answer.choices:
        if interruption := endings.interruption(choice.finish_reason):
            answer.fault = interruption
            return
        if endings.is_cut_off(choice.finish_reason):
            choice.finish_reason = CUT_OFF
    if answer.choices or answer.numbers:
        answer.model_ran = True
        answer.fault = fault_in(request, answer.choices) if answer.choices else None
    else:
        answer.fault = "the response holds no choices"


def decode_saved(request: Request, reply: Reply) -> Answer:
    """Return what a saved reply holds, without judging it again.

    If the request's path is not known, only text is decoded, which is enough for totals.
    """
    try:
        payload = decode_payload(reply.body)
        route = route_at(request.path)
        if route is None and (payload.choices or payload.kind == "response"):
            route = route_that_gave(payload)
        return _decode(route, request.body, payload)
    except (ValueError, RecursionError):
        return Answer()


def _decode(route: Route | None, request: Body, payload: Payload) -> Answer:
    answer = route.decode(request, payload) if route else Answer()
    answer.prompt_tokens = payload.count("prompt_tokens", "input_tokens", "total_tokens")
    answer.output_tokens = payload.count("completion_tokens", "output_tokens")
    if payload.model and isinstance(payload.model, str):
        answer.model = _shown_name(payload.model)
    used_every_token = _used_every_token(request, payload, answer)
    for choice in answer.choices:
        reason = choice.finish_reason
        if endings.is_cut_off(reason) or (used_every_token and not endings.interruption(reason)):
            choice.finish_reason = CUT_OFF
    return answer


def _used_every_token(request: Body, payload: Payload, answer: Answer) -> bool:
    """Whether it was cut off at its limit, though the server may call it complete.

    A server that names what stopped an answer is believed: the model can end on its last token.
    One that wrote more than the limit has ignored it.
    """
    limit = token_limit(request)
    if limit is None or answer.output_tokens != limit * len(answer.choices):
        return False
    return all(c.stop_reason is UNSET and c.matched_stop is UNSET for c in payload.choices or ())


def _prompt_tokens_read(payload: Payload, answer: Answer) -> int | None:
    """Add the tokens that came from a cache, if the server's count clearly leaves those out."""
    match payload.usage, answer.prompt_tokens:
        case {"prompt_tokens_details": {"cached_tokens": int(cached)}}, int(new) if cached > new:
            return cached + new
    return answer.prompt_tokens


def _refusal(reply: Reply) -> str:
    refusal = f"HTTP {reply.status}: {error_message(reply.body)}"
    return f"{refusal.rstrip('.')}. {HOW_TO_GIVE_A_KEY}" if reply.status == 401 else refusal


def _unreadable(reply: Reply, error: Exception) -> str:
    if isinstance(error, msgspec.ValidationError):
        return f"the response is not in the API's format ({error}): {excerpt(reply.body)}"
    return f"the response is not JSON: {excerpt(reply.body)}"
