"""Decides whether what the model wrote answers its request."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_batchgpu.routes.answer import CUT_OFF, Choice, ToolCall
from pytest_batchgpu.routes.constraints import constraint_of, schema_of
from pytest_batchgpu.routes.endings import CALLS_A_TOOL
from pytest_batchgpu.routes.exchange import Body, objects_in
from pytest_batchgpu.routes.schemas import json_misfit
from pytest_batchgpu.routes.thoughts import MORE_ROOM_TO_THINK, is_only_a_thought
from pytest_batchgpu.text import one_line

BECAUSE_OF_A_CUT = ", because it was cut off: raise max_tokens"


def fault_in(request: Body, choices: Sequence[Choice]) -> str | None:
    """Return why the choices are no answer, or None. An empty ``request`` asks for nothing."""
    if len(choices) < (wanted := choices_asked_for(request)):
        return f"the response holds {len(choices)} of {wanted} choices"
    for choice in choices:
        if fault := _fault_in_choice(request, choice):
            return fault
    return None


def wants_json(request: Body) -> bool:
    return schema_of(request) is not None or bool(tools_of(request))


def tools_of(request: Body) -> dict[str, Any]:
    """Return each tool's schema, by its name. Chat nests a tool under its type."""
    offered = objects_in(request.get("tools") or request.get("functions"))
    tools = objects_in([each.get(str(each.get("type")), each) for each in offered])
    return {str(tool["name"]): tool.get("parameters") for tool in tools if "name" in tool}


def choices_asked_for(request: Body) -> int:
    wanted = request["n"] if isinstance(request.get("n"), int) else 1
    match request.get("prompt"):
        case [str() | list(), *_] as prompts:  # A list of numbers is one prompt's tokens.
            return wanted * len(prompts)
    return wanted


def _fault_in_choice(request: Body, choice: Choice) -> str | None:
    cut_off = choice.finish_reason == CUT_OFF
    if not choice.tool_calls:
        if (choice.finish_reason or "").lower() in CALLS_A_TOOL:
            return f"the answer ends with the reason {choice.finish_reason}, and holds no call"
        advice = f": {MORE_ROOM_TO_THINK}" if cut_off else ""
        if not choice.text.strip():
            return f"the answer is empty{advice}"
        if is_only_a_thought(choice.text):
            return f"the answer is only a thought{advice}"
    fault = None
    if choice.tool_calls or "tool_choice" in request:
        fault = next(_faults_in_calls(request, choice.tool_calls), None)
    if not (fault or choice.tool_calls) and (constraint := constraint_of(request)):
        misfit = constraint.misfit(choice.text, cut_off=cut_off)
        fault = misfit and f"the answer {misfit}"
    if cut_off and choice.tool_calls and not fault:
        fault = "the answer's tool calls may be incomplete"
    return fault + BECAUSE_OF_A_CUT if fault and cut_off else fault


def _faults_in_calls(request: Body, calls: Sequence[ToolCall]) -> Iterator[str]:
    tools = tools_of(request)
    allowed = list(tools)
    must_call = False
    match request.get("tool_choice"):
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            allowed = [name]
            must_call = True
        case "required":
            must_call = bool(tools)
        case "none":
            allowed = []
    if must_call and not calls:
        yield "the answer calls no tool, though tool_choice asks for one"
    for call in calls:
        name = one_line(call.name, 60)
        if not call.name or (request and call.name not in allowed):
            yield f"the answer calls {name!r}, which the request does not offer"
        if misfit := json_misfit(call.arguments.strip() or "{}", tools.get(call.name)):
            yield f"the call of {name} {misfit}"
