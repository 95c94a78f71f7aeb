"""Conversations in ShareGPT's format, whose turns have ``from`` and ``value``."""

from typing import Any

from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.bad_rows import RowError

_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "assistant", "model"], "assistant"),
}


def is_sharegpt(turns: list[Any]) -> bool:
    return all(isinstance(t, dict) and {"from", "value"} <= t.keys() for t in turns)


def as_messages(turns: list[Any], where: str) -> list[dict[str, Any]]:
    """Return the chat up to the user's last turn. The reply to that is the model's to write."""
    messages = []
    for turn in turns:
        speaker = str(turn["from"])
        if (role := _ROLES.get(speaker.lower())) is None:
            raise RowError(
                where,
                f"a turn is from {one_line(speaker, 40)!r}, and only human, gpt and system are"
                " known. Remove it, or save the requests as an OpenAI Batch file.",
            )
        messages.append({"role": role, "content": turn["value"]})
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise RowError(where, "no user speaks in the conversation, so there is nothing to answer.")
    return messages
