"""Decodes a reply from /v1/responses."""

from pytest_batchgpu.routes.answer import CUT_OFF, Answer, Choice
from pytest_batchgpu.routes.chat import call_in, text_in
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.payload import Payload, items_in
from pytest_batchgpu.text import one_line

_CALLS = ("function_call", "custom_tool_call")
_STEPS = (
    "reasoning", "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call",
    "mcp_list_tools",
)  # fmt: skip
"""What a server does on its way to an answer."""


def decode(_request: Body, reply: Payload) -> Answer:
    items = [each for each in items_in(reply.output) if each.get("type") not in _STEPS]
    texts = [text_in(each.get("content")) for each in items if each.get("type") == "message"]
    calls = [call_in(each) for each in items if each.get("type") in _CALLS]
    others = "" if texts or calls else " ".join(f"({each.get('type')})" for each in items)
    choice = Choice("".join(texts) or others, calls, "stop")
    answer = Answer(choices=[choice], traces=[*texts, *(call.arguments for call in calls)])
    match reply.status, reply.incomplete_details:
        case _, {"reason": "max_output_tokens"}:
            choice.finish_reason = CUT_OFF
        case _, {"reason": str(reason)}:
            choice.finish_reason = reason
        case status, _ if status != "completed":
            answer.fault = f"the response's status is {one_line(str(status), 40)}"
    return answer
