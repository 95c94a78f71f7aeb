"""Looks at one answer by itself, with no control and no gold answer."""

import re
import zlib
from collections.abc import Sequence

from pytest_batchgpu.evidence.steps import Marks
from pytest_batchgpu.routes.answer import CUT_OFF, Choice, text_of
from pytest_batchgpu.routes.exchange import Body, objects_in
from pytest_batchgpu.routes.thoughts import visible_part

LABEL_CHARS = 40
"""An answer up to this long may be a label."""
_PROBE_CHARS = 16
_LONGEST_UNIT = 2000
_UNITS_TRIED = 4
_SHORTEST_LOOP = 60
_LONG_LOOP = 200
_REPEATS_UNTIL_CUT_OFF = 4
_REPEATS_TO_ITS_OWN_END = 10
_VARIED_CHARS = 100
_VARIED_TEMPERATURE = 0.5
"""Samples that are this long, at this temperature, are hardly ever all the same."""
_DATA = re.compile(
    r"[|\t]|[\]}\"'],|(?:true|false|null),|^[\W\d]*\d[\W\d]*[,; \n][\W\d]*$|^\W+\d+$"
)
"""A repeated unit like this is a table's row, or a list's item."""
_WORD = re.compile(r"\w")
_JSON = re.compile(r"(?:```(?:json)?\s*)?(?:\{\s*[\"}]|\[\s*[\]\[{\"\d-])")
_REFUSAL = re.compile(
    r"\W*(?:(?:I(?:['\u2019]m| am) (?:\w+ )?sorry|Sorry|I apologi[sz]e|Unfortunately"
    r"|As an AI[^,.]*)\W+(?:but )?)*"
    r"I(?: cannot| can(?:['\u2019]| no)t| won['\u2019]t| will not"
    r"|(?:['\u2019]m| am) (?:unable|not able) to)"
    r" (?:help|assist|comply|fulfil|provide|answer|do th|support|engage|create|generate|continue)",
    re.IGNORECASE,
)
_NO_MATCH = re.compile(
    r"^(?!\W*error)(?s:.*?)"
    r"\b(?:no|not|none|nothing|\w+n['\u2019]t|cannot|unable)\b.{0,80}\b(?:match|found|find|relevant"
    r"|mention|contain|detect|identif|appl(?:y|ies|icable)|present|state[ds]|specif|need|requir)",
    re.IGNORECASE,
)


def marks_of(request: Body, prompt: str, choices: Sequence[Choice]) -> Marks:
    """Look at an answer that has at least one choice. ``prompt`` is all of the request's text."""
    whole = text_of(choices[0])
    text = visible_part(whole).strip()
    is_json = _JSON.match(text)
    flaws = (flaw_in(choice, prompt) for choice in choices)
    return Marks(
        prompt=_hash(prompt + _parts_of(request)),
        text=_hash("".join(text.split()) if is_json else text),
        flaw=next(filter(None, flaws), None),
        is_a_refusal=is_a_refusal(text, prompt),
        is_prose=len(text) > LABEL_CHARS and not (is_json or _says_nothing_was_found(text, prompt)),
        has_copies=_has_copies(request, choices) if len(choices) > 1 else None,
    )


def is_a_refusal(answer: str, prompt: str) -> bool:
    text = visible_part(answer).strip()
    return bool(_REFUSAL.match(text)) and not _says_nothing_was_found(text, prompt)


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _parts_of(request: Body) -> str:
    """Return a request's messages that have parts, such as images, which its text leaves out."""
    turns = objects_in(request.get("messages") or request.get("input"))
    return "".join(str(turn["content"]) for turn in turns if isinstance(turn.get("content"), list))


def _says_nothing_was_found(text: str, prompt: str) -> bool:
    """Whether it is a short sentence that says so, or that the prompt asks for."""
    if len(text) > _LONG_LOOP:
        return False
    return text.strip("\"'.") in prompt or bool(_NO_MATCH.match(text))


def _has_copies(request: Body, choices: Sequence[Choice]) -> bool | None:
    temperature = request.get("temperature")
    is_cold = isinstance(temperature, int | float) and temperature < _VARIED_TEMPERATURE
    first = choices[0].text
    if is_cold or request.get("top_k") == 1 or len(first) < _VARIED_CHARS or _JSON.match(first):
        return None
    return all(choice.text == first for choice in choices)


def flaw_in(choice: Choice, prompt: str) -> str | None:
    text = text_of(choice)
    is_cut_off = choice.finish_reason == CUT_OFF
    if _loops(text, prompt, is_cut_off=is_cut_off):
        return "a loop"
    whole_characters = text.rstrip("\ufffd") if is_cut_off else text  # A cut can split one.
    if any(mark in whole_characters and mark not in prompt for mark in "\ufffd\0"):
        return "broken characters"
    return None


def _loops(text: str, prompt: str, *, is_cut_off: bool) -> bool:
    """Whether it ends on one unit over and over. One that ended by itself needs more repeats."""
    if not is_cut_off:
        text = text.rstrip('"`}] \n')
    if len(text) < _SHORTEST_LOOP:
        return False
    probe = text[-_PROBE_CHARS:]
    end = len(text)
    for _ in range(_UNITS_TRIED):
        end = text.rfind(probe, max(0, len(text) - _LONGEST_UNIT), end - 1) + _PROBE_CHARS
        if end < _PROBE_CHARS:
            return False
        unit = text[end:]
        repeats = _REPEATS_UNTIL_CUT_OFF if is_cut_off else _REPEATS_TO_ITS_OWN_END
        length = _LONG_LOOP if not is_cut_off and _WORD.search(text) else _SHORTEST_LOOP
        run = unit * max(repeats, length // len(unit))
        if text.endswith(run):
            is_data = not is_cut_off and _DATA.search(unit)
            return not (is_data or run[len(unit) :].strip() in prompt) or run.isspace()
    return False
