"""Decides whether a saved value is an answer: a text, numbers, or a provider's whole reply."""

import math

from pytest_batchgpu.audit.replies import Replies, RowState, failed_if
from pytest_batchgpu.files.row import is_blank
from pytest_batchgpu.routes import endings
from pytest_batchgpu.routes.thoughts import is_only_a_thought

ANSWER_FIELDS = (
    "answer", "completion", "generated_text", "output", "prediction", "response", "result",
    "embedding", "embeddings", "predictions", "modeloutput", "sagemakeroutput",
)  # fmt: skip
"""Usual names of the answer's field, in lower case."""
_SPELLED_EMPTY = {"NaN", "nan", "null", "NULL", "None", "<NA>", "[]", "{}"}
"""What an empty value becomes when a program saves it as text."""
_NO_ERROR = {"", "none", "false", "0"}


def state_of(value: object, replies: Replies | None = None) -> RowState:
    """``replies`` knows the record's request."""
    if isinstance(value, dict) and (state := (replies or Replies()).state_of(value)) is not None:
        return state
    match value:
        case dict(fields):
            named = {str(name).lower(): each for name, each in fields.items()}
            if is_an_error(named.get("error") or named.get("errormessage")):
                return RowState.FAILED
            # An object with more in it is structured output, in which one field may be empty.
            if len(named) == 1 and named.keys() & ANSWER_FIELDS:
                return state_of(next(iter(named.values())), replies)
            return failed_if(all(map(is_blank, named.values())))
        case [dict() as only]:
            return state_of(only, replies)
        case list(items):
            has_nan = any(isinstance(each, float) and not math.isfinite(each) for each in items)
            return failed_if(has_nan or all(state_of(each) is RowState.FAILED for each in items))
        case str(text) if text.strip() in _SPELLED_EMPTY or is_only_a_thought(text):
            return RowState.FAILED
    return failed_if(is_blank(value))


def finish_reason_in(value: object) -> str | None:
    """Return the reason in a column, unless that is empty or holds a token, as vLLM's can."""
    reason = str(value).strip().removeprefix("FinishReason.")
    is_a_word = isinstance(value, str) and reason.replace("_", "").replace("-", "").isalpha()
    return reason if is_a_word and reason not in _SPELLED_EMPTY else None


def state_after(finish_reason: str | None) -> RowState:
    if endings.is_cut_off(finish_reason):
        return RowState.CUT_OFF
    return failed_if(endings.interruption(finish_reason))


def as_word(value: object) -> str:
    """Return a status or a flag as lower-case text. A data frame may have made 500.0 of 500."""
    return str(value).strip().lower().removesuffix(".0")


def is_an_error(value: object) -> bool:
    """Whether an error's column holds one. Arrow fills a column of objects with objects of null."""
    if isinstance(value, dict):
        return any(map(is_an_error, value.values()))
    is_empty = not value or str(value).strip() in _SPELLED_EMPTY
    return not is_empty and as_word(value) not in _NO_ERROR
