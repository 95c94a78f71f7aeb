"""Decodes a whole reply to a chat or to a plain completion."""

import msgspec

from pytest_batchgpu.routes.answer import Answer, Choice, Tokens, ToolCall
from pytest_batchgpu.routes.exchange import Body, objects_in
from pytest_batchgpu.routes.logprobs import places_in
from pytest_batchgpu.routes.payload import Message, Payload, PayloadChoice

_NO_MESSAGE = Message()


def decode(request: Body, reply: Payload) -> Answer:
    answer = Answer(choices=list(map(_choice, reply.choices or ())))
    for choice in answer.choices:
        answer.traces.append(choice.text)
        answer.traces += [call.arguments for call in choice.tool_calls]
    match reply.choices, reply.sglext:
        case [first, *_], {"input_ids": list(prompt), "output_ids": [list(output), *_]}:
            first.prompt_token_ids = prompt
            first.token_ids = output
    if reply.choices and reply.choices[0].token_ids:
        answer.tokens = _tokens(request, reply, reply.choices[0])
    return answer


def text_in(content: object) -> str:
    """Return the text of a message's ``content``. Of a list of parts, thoughts are left out."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    said = (
        each for each in objects_in(content) if each.get("type") in (None, "text", "output_text")
    )
    return "".join(text_in(each.get("text")) for each in said)


def call_in(call: Body) -> ToolCall:
    """Read a call, or a streamed piece of one. A custom tool takes one text, and no JSON."""
    inner = call.get("function") or call.get("custom") or call
    fields = inner if isinstance(inner, dict) else {}
    arguments = {"input": fields["input"]} if "input" in fields else fields.get("arguments") or ""
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(text_in(fields.get("name")), text)


def _choice(choice: PayloadChoice) -> Choice:
    message = choice.message or _NO_MESSAGE
    text = text_in(message.content or choice.text)
    if isinstance(message.audio, dict):
        text = text or text_in(message.audio.get("transcript")) or "(audio)"
    calls = message.tool_calls or ([message.function_call] if message.function_call else [])
    thought = text_in(message.reasoning or message.reasoning_content)
    return Choice(text, list(map(call_in, calls)), choice.finish_reason or None, thought)


def _tokens(request: Body, reply: Payload, first: PayloadChoice) -> Tokens | None:
    prompt = reply.prompt_token_ids or first.prompt_token_ids
    output = first.token_ids or []
    counted = reply.count("completion_tokens")  # A hidden thought may be a gap in the ids.
    if not prompt or (len(output) != counted and len(reply.choices or ()) == 1):
        return None
    drawn = places_in(first.logprobs)
    is_whole = len(drawn) == len(output)
    return Tokens(prompt, output, model=request.get("model"), drawn=drawn if is_whole else [])
