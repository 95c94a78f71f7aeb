"""Tells a reasoning model's thought from its answer."""

MORE_ROOM_TO_THINK = (
    "raise max_tokens, or turn thinking off (for Qwen3:"
    " sampling.chat_template_kwargs.enable_thinking = false)"
)
_OPEN = "<think>"
_CLOSE = "</think>"


def visible_part(output: str) -> str:
    """The output without its reasoning. An unclosed <think> block hides the rest."""
    return output.rpartition(_CLOSE)[2].partition(_OPEN)[0]


def ends_in_a_thought(text: str) -> bool:
    return _OPEN in text.rpartition(_CLOSE)[2]


def began_in_a_thought(answer: str) -> bool:
    """Whether the answer closes a thought that it never opened, so that its prompt did."""
    before, closed, _ = answer.partition(_CLOSE)
    return bool(closed) and _OPEN not in before


def is_only_a_thought(output: str) -> bool:
    """Whether nothing follows its reasoning. An output that is JSON has tags only as text."""
    has_a_tag = "think>" in output
    return has_a_tag and not visible_part(output).strip() and output.lstrip()[0] not in "{["
