"""Tells a reasoning model's thought from its answer, in the forms that vLLM's parsers know."""

import re

MORE_ROOM_TO_THINK = (
    "raise max_tokens, or turn thinking off (for Qwen3:"
    " sampling.chat_template_kwargs.enable_thinking = false)"
)
_THINK = r"(?:seed:|mm:|ifm\|)?think(?:_fast(?:er)?|:\w+)?"
_FINAL = r"<\|channel\|>final(?:[^<]|<\|constrain\|>){0,40}<\|message\|>"
_FORMS = [
    (f"<{_THINK}>", f"</{_THINK}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|channel\|>analysis", _FINAL),  # gpt-oss
    (r"<\|channel>", r"<channel\|>"),  # Gemma
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|open\|>think<\|sep\|>", r"<\|close\|>think<\|sep\|>"),  # Kimi
    (r"<\|plamo:begin_think:plamo\|>", r"<\|plamo:end_think:plamo\|>"),
]  # fmt: skip
_OPEN = re.compile("|".join(opening for opening, _ in _FORMS))
_CLOSE = re.compile("|".join(closing for _, closing in _FORMS))
_IN_PROSE = re.compile(
    r"\s*Here(?:'s| is) my thought process:(?:.*?Here(?:'s| is) my response:|.*)", re.DOTALL
)
"""Granite's form. It counts only at the start."""
_WRAPPED = re.compile(
    r"\s*(?:<answer>|<response>|<\|START_RESPONSE\|>|<\|open\|>response<\|sep\|>)(.*?)"
    r"(?:(?:</answer>|</response>|<\|END_RESPONSE\|>|<\|close\|>response<\|sep\|>)\s*)?",
    re.DOTALL,
)
"""What some models put round the answer that follows a thought."""
SPECIAL_TOKENS = (
    r"(?i)think|channel|<\|(?:message|constrain|open|close|sep|(?:START|END)_RESPONSE)\|>"
)
"""An engine has to keep the special tokens that this finds. Without them a thought has no end."""
_TAG_CHARS = re.compile(r"<|\[/?T")


def visible_part(output: str) -> str:
    """Return the output without its reasoning. A thought that is never closed hides the rest."""
    if prose := _IN_PROSE.match(output):
        return output[prose.end() :]
    if not _TAG_CHARS.search(output):
        return output
    *thoughts, rest = _CLOSE.split(output)
    answer = _OPEN.split(rest, maxsplit=1)[0]
    wrapped = thoughts and _WRAPPED.fullmatch(answer)
    return wrapped[1] if wrapped else answer


def without_a_thought(output: str) -> str:
    """Return what to save as the answer. An output that is JSON has tags only as text."""
    is_json = output.lstrip().startswith(("{", "[")) and not _OPEN.match(output.lstrip())
    visible = output if is_json else visible_part(output)
    return visible if visible == output else visible.strip()


def thought_in(output: str) -> str:
    """Return the reasoning that ``without_a_thought`` leaves out, without its marks."""
    if without_a_thought(output) == output:
        return ""
    if prose := _IN_PROSE.match(output):
        return prose[0].strip()
    *closed, rest = _CLOSE.split(output)
    thoughts = [*closed, *_OPEN.split(rest, maxsplit=1)[1:]]
    return "\n\n".join(_OPEN.sub("", each).strip() for each in thoughts).strip()


def ends_in_a_thought(text: str, *, opened: bool = False) -> bool:
    """With ``opened``, the prompt had already begun a thought."""
    *thoughts, rest = _CLOSE.split(text)
    in_prose = bool(_IN_PROSE.match(text)) and not visible_part(text)
    return in_prose or bool(_OPEN.search(rest)) or (opened and not thoughts)


def began_in_a_thought(answer: str) -> bool:
    """Whether the answer closes a thought that it never opened, so that its prompt did."""
    before, *closed = _CLOSE.split(answer, maxsplit=1)
    return bool(closed) and not _OPEN.search(before) and "<|channel|>" not in answer


def is_only_a_thought(output: str) -> bool:
    return bool(output.strip()) and not without_a_thought(output).strip()
