"""Reads the rows of batch services, which wrap each answer in fields that say how it ended."""

from pytest_batchgpu.audit.replies import Replies, RowState, failed_if, worst
from pytest_batchgpu.audit.values import as_word, finish_reason_in, is_an_error, state_of
from pytest_batchgpu.files.row import Row, is_blank

OUR_COLUMNS = {"output", "finish_reason", "prompt_tokens", "output_tokens", "error"}
_ERROR_COLUMNS = ("error", "errors", "error_message", "exception", "__inference_error__")
_BAD_STATUSES = {
    "error", "errored", "failed", "failure", "expired", "canceled", "cancelled", "timeout",
    "incomplete", "pending",
}  # fmt: skip
_GOOD_STATUSES = {"", "ok", "200", "success", "succeeded", "completed", "done"}


def state_in_envelope(row: Row, replies: Replies) -> RowState | None:
    """Return the state of the answer in a row of a known form, or None for any other row."""
    if row.fields.keys() >= OUR_COLUMNS:
        if isinstance(output := row.fields["output"], str):
            return replies.state_of_a_text(output, finish_reason_in(row.fields["finish_reason"]))
        return failed_if(is_blank(output))
    # Outside these forms, a response that is JSON in a string is the model's own text.
    is_vertex = row.name_of(["request", "instance"]) and row.name_of(["status"])
    if is_vertex and (name := row.name_of(["response", "predictions"])):
        status = as_word(row.get("status") or "")
        state = state_of(row.nested(name), replies)
        return worst([failed_if(status not in _GOOD_STATUSES), state])
    read = row.nested if row.name_of(["custom_id"]) else row.get
    match read("response"), read("result"), read("body"):
        case {"status_code": status}, _, _ if as_word(status) != "200":  # OpenAI's, and vLLM's
            return RowState.FAILED
        case ({"body": reply}, _, _) | (_, {"type": "succeeded", "message": reply}, _):
            return state_of(reply, replies)
        case {"status_code": _} as response, _, _ if response.keys() <= {
            "status_code",
            "request_id",
        }:
            return RowState.FAILED
        case _, {"type": "errored" | "expired" | "canceled"}, _:  # Anthropic's
            return RowState.FAILED
        case _, _, {"choices": _} as reply:
            return state_of(reply, replies)
    return None


def reports_a_failure(added: dict[str, object]) -> bool:
    """Whether the columns that a job added, by their names in lower case, say that it failed."""
    return (
        any(is_an_error(added.get(name)) for name in _ERROR_COLUMNS)
        or any(_is_bad(as_word(added.get(name))) for name in ("status", "status_code"))
        or as_word(added.get("success")) in ("false", "0")
    )


def _is_bad(status: str) -> bool:
    return status in _BAD_STATUSES or (len(status) == 3 and status.isdecimal() and status >= "400")
