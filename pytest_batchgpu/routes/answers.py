"""Decides whether a reply's choices answer their request. Stages, ``run`` and ``audit`` use it."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from pytest_batchgpu.routes.reading import Body, Choice, ToolCall, objects_in
from pytest_batchgpu.routes.schemas import misfit_in
from pytest_batchgpu.routes.thoughts import MORE_ROOM_TO_THINK, visible_part
from pytest_batchgpu.text import one_line

_FAILED_FINISHES = {"error", "abort", "content_filter"}
_SHAPING_FIELDS = {"response_format", "text", "structured_outputs"}
"""Every field that a pattern in ``_schema_of`` starts from."""


def fault_in(request: Body, choices: Sequence[Choice]) -> str | None:
    """Return why the choices are no answer, or None. An empty ``request`` asks for nothing."""
    wanted = request.get("n")
    if not choices:
        return "the response holds no choices"
    if isinstance(wanted, int) and len(choices) < wanted:
        return f"the response holds {len(choices)} of {wanted} choices"
    for choice in choices:
        if fault := _fault_in_choice(request, choice):
            return fault
    return None


def failed_finish(finish_reason: str | None) -> str | None:
    failed = finish_reason in _FAILED_FINISHES
    return f"the server ended the request with the reason {finish_reason}" if failed else None


def text_of(choice: Choice) -> str:
    """Return what is scored and compared: its text, or its tool calls as one JSON object."""
    if not choice.tool_calls:
        return choice.text
    first, *rest = (
        {"name": call.name, "arguments": _parsed(call.arguments)} for call in choice.tool_calls
    )
    return msgspec.json.encode(first | ({"then": rest} if rest else {})).decode()


def wants_json(request: Body) -> bool:
    return _schema_of(request) is not None or bool(_tools_of(request))


def field_names(request: Body) -> list[str]:
    """Return the top-level fields that the request's schema gives a structured output."""
    match _schema_of(request):
        case {"properties": dict(properties)}:
            return list(properties)
    return []


def fields_in(request: Body, choice: Choice) -> Body:
    """Return the fields of a structured output. Free text has none."""
    is_structured = not choice.tool_calls and _schema_of(request) is not None
    parsed = _parsed(_past_the_thought(choice.text)) if is_structured else None
    return parsed if isinstance(parsed, dict) else {}


def _past_the_thought(text: str) -> str:
    return text if text.lstrip().startswith("{") else visible_part(text)  # A tag in JSON is text.


def _fault_in_choice(request: Body, choice: Choice) -> str | None:
    was_cut = choice.finish_reason == "length"
    more_tokens = ", because it was cut off: raise max_tokens" if was_cut else ""
    if failure := failed_finish(choice.finish_reason):
        return failure
    if not (choice.text.strip() or choice.tool_calls):
        return "the answer is empty" + (f": {MORE_ROOM_TO_THINK}" if was_cut else "")
    involves_tools = choice.tool_calls or "tool_choice" in request
    if involves_tools and (fault := next(_faults_in_calls(request, choice.tool_calls), None)):
        return fault + more_tokens
    schema = None if choice.tool_calls else _schema_of(request)
    if schema is not None and (misfit := _misfit(_past_the_thought(choice.text), schema)):
        return f"the answer {misfit}{more_tokens}"
    return None


def _faults_in_calls(request: Body, calls: Sequence[ToolCall]) -> Iterator[str]:
    tools, named = _tools_of(request), None
    match request.get("tool_choice"):
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            named = name
    if not calls and (named or (tools and request.get("tool_choice") == "required")):
        yield "the answer calls no tool, though tool_choice asks for one"
    allowed = [] if request.get("tool_choice") == "none" else [named] if named else [*tools]
    for call in calls:
        name = one_line(call.name, 60)
        if not call.name or (request and call.name not in allowed):
            yield f"the answer calls {name!r}, which the request does not offer"
        if misfit := _misfit(call.arguments.strip() or "{}", tools.get(call.name) or {}):
            yield f"the call of {name} {misfit}"


def _tools_of(request: Body) -> dict[str, Any]:
    """Return each tool's schema, by its name. Chat nests a tool under its type."""
    offered = objects_in(request.get("tools") or request.get("functions"))
    tools = objects_in([each.get(str(each.get("type")), each) for each in offered])
    return {str(tool["name"]): tool.get("parameters") for tool in tools if "name" in tool}


def _schema_of(request: Body) -> object:
    """Return the schema of a structured output, or None if the answer is free text."""
    if _SHAPING_FIELDS.isdisjoint(request):  # The patterns are slow, and most requests have none.
        return None
    match request:
        case (
            {"response_format": {"json_schema": {"schema": schema}}}
            | {"text": {"format": {"type": "json_schema", "schema": schema}}}
            | {"structured_outputs": {"json": dict() as schema}}
        ):
            return schema
        case {"structured_outputs": {"json": str(encoded)}}:
            return _parsed(encoded)
        case (
            {"response_format": {"type": "json_object"}}
            | {"text": {"format": {"type": "json_object"}}}
            | {"structured_outputs": {"json_object": True}}
        ):
            return {}
    return None


def _misfit(text: str, schema: object) -> str | None:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return "is not valid JSON"
    return misfit_in(value, schema)


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text
