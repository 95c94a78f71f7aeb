"""Checks a dataset's gold answers against its scorer, and reads their decimal commas."""

import re
from collections.abc import Sequence

from msgspec import structs

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.math_scorer import INSTALL_MATH
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Scorer

_WITH_A_DECIMAL_COMMA = re.compile(
    r"-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+(?:[eE][+-]?\d+)?)?\s?%?"
)
_WITH_A_DECIMAL_POINT = re.compile(
    r"-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+(?:[eE][+-]?\d+)?)?\s?%?"
)
_MATHEMATICS = re.compile(r"[\\^=]|\d\s*[-+*/,)a-z]|^[(\[]-?\d")


def first_with_a_decimal_comma(records: Sequence[Record]) -> Record | None:
    """Return a record whose answer can only have a decimal comma. "1,500" could have either."""
    return next((each for each in records if _fits(each) == (True, False)), None)


def with_decimal_points(records: Sequence[Record], witness: Record) -> list[Record]:
    """Rewrite the numbers of a column that has decimal commas, as ``witness`` shows."""
    for record in records:
        if _fits(record) == (False, True):
            raise InputError(
                f"{record.where}: the answer {record.answer!r} has a decimal point or thousands"
                f" commas, but {witness.answer!r} at {witness.where} has a decimal comma."
                " Write them all one way."
            )
    swap = str.maketrans({".": "", ",": ".", " ": ""})
    return [
        structs.replace(each, answer=str(each.answer).translate(swap)) if _fits(each)[0] else each
        for each in records
    ]


def _fits(record: Record) -> tuple[bool, bool]:
    answer = (record.answer or "").strip()
    with_a_comma = bool(_WITH_A_DECIMAL_COMMA.fullmatch(answer))
    return with_a_comma, bool(_WITH_A_DECIMAL_POINT.fullmatch(answer))


def refuse_unusable_answers(records: Sequence[Record], scorer: Scorer) -> None:
    unusable = [each for each in records if each.answer and scorer.gold(each.answer) is None]
    if unusable:
        name = scorer.version.split()[0]
        answers = [str(each.answer) for each in unusable]
        raise InputError(
            f"{unusable[0].where}: the {name} scorer cannot use the answer"
            f" {one_line(answers[0], 60)!r}. Correct it, or {_advice(answers, name)}."
        )


def _advice(answers: Sequence[str], tried: str) -> str:
    def most(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.search(answer)) for answer in answers) >= len(answers)

    if tried != "json" and most(re.compile(r'^\s*(?:\{\s*"|\[\s*["{])')):
        return 'set scorer = "json"'
    if tried == "json":
        return "set scoring.field to the field that it is the right value of"
    if tried != "choice" and most(re.compile(r"^\s*[A-J]\s*$")):
        return 'set scorer = "choice"'
    if tried != "math" and most(_MATHEMATICS):
        return f'set scorer = "math", after {INSTALL_MATH}'
    return (
        'set scorer = "exact" if the model answers with that text alone, or else "regex" with a'
        " scoring.pattern that finds it"
    )
