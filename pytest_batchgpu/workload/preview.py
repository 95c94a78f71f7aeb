"""Shows a request as the model will get it."""

import textwrap

import msgspec

from pytest_batchgpu.routes.exchange import Body, objects_in
from pytest_batchgpu.routes.requests import prompt_parts, without_text
from pytest_batchgpu.text import one_line

_ENDS_CHARS = 600


def preview(id_: str, body: Body) -> str:
    options = without_text(body)
    lines = [f"id {one_line(id_, 60)}: {one_line(msgspec.json.encode(options).decode(), 300)}"]
    roles = [str(turn.get("role")) for turn in objects_in(body.get("messages"))]
    for number, part in enumerate(prompt_parts(body)):
        text = part
        if len(part) > 2 * _ENDS_CHARS:
            left_out = len(part) - 2 * _ENDS_CHARS
            text = f"{part[:_ENDS_CHARS]}... [{left_out:,} more characters] {part[-_ENDS_CHARS:]}"
        lines += [f"  {roles[number] if roles else 'prompt'}:", textwrap.indent(text, "    ")]
    return "\n".join(lines)
