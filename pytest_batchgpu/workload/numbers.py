"""Reads the number that a model gave as its answer.

Every pattern here takes time linear in the text, however long and strange the text is.
"""

import re
import string
from collections.abc import Callable
from decimal import Decimal

from pytest_batchgpu.routes.thoughts import visible_part

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60}"
# A minus straight after a word, a digit or a bracket is a hyphen or a subtraction.
_SIGN = r"(?:(?<![\w)\]%])-)?"
_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})[$€£]?(?:"
    rf"\\[dt]?frac\{{(?P<over>-?\d{{1,30}})\}}\{{(?P<under>\d{{1,30}})\}}"
    rf"|(?<![\d^])(?<!\^\{{)(?P<digits>{_DIGITS})(?:/(?P<divisor>\d{{1,30}})(?![\d/]|\.\d))?)",
    re.ASCII,
)
_SCIENTIFIC = re.compile(r"-?\d{1,30}(?:\.\d{1,30})?[eE][+-]?\d{1,2}", re.ASCII)
_MARKER = re.compile(
    r"####|\\boxed\s?\{|answer(?:[\"'*]{0,3}\s{0,3}[:=]|\s(?:is|would be|will be)\b)|\na:"
)
_LABELS = ("answer:", "\na:")
_NEXT_QUESTION = re.compile(r"\n[ \t]{0,8}(?:Question|Q):")
_HEADING = re.compile(r"####[ \t]+\**(?:\d{1,2}[.)]\s+\**[A-Za-z]|(?:Step|Part|Case)\b)")
_LATEX = [("{,}", ","), (",\\!", ","), ("\\,", ""), ("\\$", "$"), ("\N{MINUS SIGN}", "-")]
_DECIMAL_COMMA = re.compile(r"(?<![\d,.(\[])(\d{1,60}),(\d\d?)(?![,.]?\d)", re.ASCII)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s(?=[A-Z*])")
_BOLD = re.compile(r"\*\*([^*\n]{1,60})\*\*")
_SUM = re.compile(r"[\d\s.,$%()*/+x\\{}-]*=")
_WORKS_SOMETHING_OUT = re.compile(r"=|\b(?:add|subtract|multipl|divid|equal|give|round)", re.I)
_EQUALS = re.compile(r"=[\s*\\(]{0,6}\Z")
_IS = re.compile(r"\b(?:is|are|was|were|be)[\s*\\(]{1,6}\Z")
_PUNCTUATION = re.compile(r"[^A-Za-z]*")
_REACH = 300
"""How far after its marker an answer may stand."""

Number = re.Match[str]


def extract_number(output: str) -> Decimal | None:
    """The number after the last explicit marker, or else the last number.

    If that stands in a sentence with other numbers, one of those may be the answer instead.
    """
    return _extract(_DECIMAL_COMMA.sub(r"\1.\2", _plain(output)), _meant)


def extract_by_first_rules(output: str) -> Decimal | None:
    """What version 1 of the scorer read. Its baselines are compared by this."""
    return _extract(_plain(output), lambda usual, _: usual)


def _plain(output: str) -> str:
    text = visible_part(output).lstrip()
    if question := _NEXT_QUESTION.search(text):
        text = text[: question.start()]
    for spelling, plain in _LATEX:
        text = text.replace(spelling, plain)
    return text


def _extract(text: str, choose: Callable[[Number, int], Number]) -> Decimal | None:
    """``choose`` gets the usual reading, and the end of its marker, or 0 without one."""
    # ASCII lowering keeps every position, which str.lower does not.
    markers = list(_MARKER.finditer(text.encode("ascii", "replace").lower().decode()))
    end = len(text)
    for marker in reversed(markers):
        if not _HEADING.match(text, marker.start()):
            if marker[0] in _LABELS and _opens_the_working(text[marker.end() : end]):
                break
            boxed = marker[0].endswith("{")
            reach = min(end, marker.end() + _REACH)
            if found := _stated_number(text, marker.end(), reach, boxed=boxed):
                direct = boxed or _PUNCTUATION.fullmatch(text, marker.end(), found.start())
                return _value(found if direct else choose(found, marker.end()))
        end = marker.start()
    last = _last_number(text)
    return last and _value(choose(last, 0))


def parse_gold(answer: str) -> Decimal | None:
    """The number after ``####``, or the whole answer if that is only a number."""
    text = answer.rpartition("####")[2].strip().rstrip("%").rstrip(".")
    text = text.replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(text):  # As spreadsheets and JSON write large and small numbers.
        return Decimal(text)
    found = _NUMBER.fullmatch(text)
    return _value(found) if found else None


def format_number(value: Decimal) -> str:
    if value == 0:
        return "0"
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _stated_number(text: str, start: int, end: int, *, boxed: bool) -> Number | None:
    """The first number on the marker's line; of a sum such as "9 * 2 = 18", its result."""
    stated = text[start:end].lstrip(":* \t\r\n")
    start = end - len(stated)
    end = start + len(stated.partition("\n")[0])
    first = _NUMBER.search(text, start, end)
    working = first and _SUM.match(text, first.end(), end)
    if first and working and not (boxed and "}" in working[0]):
        return _NUMBER.search(text, working.end(), end) or first
    return first


def _meant(usual: Number, marker_end: int) -> Number:
    """Of the numbers in ``usual``'s sentence: the one in bold, or else the last sum's result."""
    text = usual.string
    start, end = _sentence_around(usual, marker_end)
    if _EQUALS.search(text, start, usual.start()):
        return usual
    spans = (
        found.span(1)
        for found in _BOLD.finditer(text, start, end)
        if not _is_a_heading(found, text[start : found.start()])
    )
    if len(bold := [number for span in spans for number in _NUMBER.finditer(text, *span)]) == 1:
        return bold[0]
    equals = text.rfind("=", 0, start)
    result = equals >= 0 and _NUMBER.search(text, equals, min(start, equals + 20))
    concludes = _IS.search(text, start, usual.start())
    if not result or concludes or _WORKS_SOMETHING_OUT.search(text, start, end):
        return usual
    # A last number that is new may have been worked out in the model's head.
    is_new = not (marker_end or _occurs(usual, start - 10 * _REACH, start))
    if is_new or _occurs(usual, max(result.end(), start - _REACH), start):
        return usual
    return result if _occurs(result, start, end) else usual


def _is_a_heading(bold: re.Match[str], before: str) -> bool:
    return ":" in bold.string[bold.end() - 3 : bold.end() + 1] or not re.search("[a-zA-Z]", before)


def _sentence_around(number: Number, earliest: int) -> tuple[int, int]:
    text = number.string
    (first, last) = number.span()
    near = max(earliest, first - _REACH)
    start = max((found.end() for found in _SENTENCE_END.finditer(text, near, first)), default=near)
    ending = _SENTENCE_END.search(text, last, last + _REACH)
    return start, ending.start() if ending else last + _REACH


def _occurs(number: Number, start: int, end: int) -> bool:
    return _value(number) in map(_value, _NUMBER.finditer(number.string, max(0, start), end))


def _opens_the_working(text: str) -> bool:
    """Whether an "Answer:" heads lines of sums, as it does in few-shot prompts."""
    line, _, rest = text.lstrip().partition("\n")
    return len(_NUMBER.findall(line[:_REACH])) > 1 and _NUMBER.search(rest) is not None


def _last_number(text: str) -> Number | None:
    """No number holds a space, so the word with the last digit is nearly always enough to read."""
    if (last_digit := max(map(text.rfind, string.digits))) < 0:
        return None
    for start in (text.rfind(" ", 0, last_digit) + 1, 0):
        if numbers := list(_NUMBER.finditer(text, start)):
            return numbers[-1]
    return None


def _value(found: Number) -> Decimal | None:
    value = Decimal((found["over"] or found["digits"]).replace(",", ""))
    if under := found["under"] or found["divisor"]:
        if int(under) == 0:
            return None
        value /= Decimal(under)
    return value.copy_negate() if found["sign"] else value
