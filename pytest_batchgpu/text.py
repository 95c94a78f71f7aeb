"""Escapes, shortens and unwraps users' and models' text."""

import difflib
import re
from collections.abc import Iterable, Sequence

CUT_MARK = "..."
# Control characters, line separators, bidirectional overrides and lone surrogates.
_ACTIVE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# CI runners obey lines such as "::error::" and "##[group]" in a job's output.
_CI_COMMAND = re.compile(r"(?m)^(\s*:)(?=:)|(##)(?=\[|vso\[)")


def escape_controls(text: str) -> str:
    """Escape everything in ``text`` that a terminal or a CI runner would act on."""
    spelled = _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return _CI_COMMAND.sub(lambda found: found[0] + "\\", spelled)


def one_line(text: str, limit: int = 200) -> str:
    """Shorten a text. Every cut is marked, so that a Redactor can find half a secret before it."""
    line = " ".join(text[: limit * 4].split())
    if len(line) > limit or len(text) > limit * 4:
        line = line[: limit - len(CUT_MARK)] + CUT_MARK
    return escape_controls(line)


def without_a_fence(text: str) -> str:
    """Return the JSON inside a Markdown code block, or any other text as it is."""
    is_fenced = text.startswith("```") and text.endswith("```")
    return text[3:-3].removeprefix("json") if is_fenced else text


def abbreviate(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(one_line(name, 60) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def did_you_mean(wrong: str, valid: Iterable[str]) -> str:
    names = sorted(valid)
    close = difflib.get_close_matches(wrong.lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."


def difference(old: str, new: str) -> str:
    """Show the words that changed as [-old-]{+new+}, with a few on either side."""
    was, now = (re.findall(r"\n|\S+", text) for text in (old, new))
    places = []
    for group in difflib.SequenceMatcher(None, was, now, autojunk=False).get_grouped_opcodes(4):
        parts = []
        for kind, a, b, c, d in group:
            gone, come = (" ".join(words).replace("\n", "\\n") for words in (was[a:b], now[c:d]))
            marked = f"[-{gone}-]" if gone else ""
            if come:
                marked += f"{{+{come}+}}"
            parts.append(gone if kind == "equal" else marked)
        places.append(" ".join(parts))
    return " ... ".join(places)
