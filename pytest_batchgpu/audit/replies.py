"""Says how a record ended, from a model's reply in any vendor's form. The one reader decides."""

import enum
from collections.abc import Iterable, Iterator, Sequence

from pytest_batchgpu.files.cells import as_json, unescaped
from pytest_batchgpu.routes import endings
from pytest_batchgpu.routes.answer import Answer, Choice
from pytest_batchgpu.routes.choices import choices_asked_for, tools_of
from pytest_batchgpu.routes.exchange import Body, Reply, Request, objects_in
from pytest_batchgpu.routes.reader import read, set_fault
from pytest_batchgpu.routes.table import CHAT

_NO_CALL = {"type", "thoughtSignature", "reasoningContent"}
"""A part without text that has anything else in it is a call of a tool, or an image."""


class RowState(enum.IntEnum):
    """How a record ended, from best to worst."""

    ANSWERED = 0
    CUT_OFF = 1
    FAILED = 2


def failed_if(condition: object) -> RowState:
    return RowState.FAILED if condition else RowState.ANSWERED


def worst(states: Iterable[RowState]) -> RowState:
    return max(states, default=RowState.FAILED)


def _texts_in(value: object) -> Iterator[str]:
    match value:
        case str():
            yield unescaped(value)
        case dict() | [str() | dict() | list(), *_]:
            for each in value.values() if isinstance(value, dict) else value:
                yield from _texts_in(each)


class Replies:
    """Reads what an output holds for one record, beside that record's request."""

    def __init__(self, request: Body | None = None) -> None:
        self.request = request or {}
        self.models: tuple[str, str] | None = None
        """The model that the request names, and the one that the reply does."""
        self.choices: list[Choice] = []
        """What the model wrote."""
        self.was_read = False
        """The reader found an answer, so ``choices`` is known."""

    def take_as_choices(self, values: Sequence[object]) -> None:
        """Take the texts in a row's own columns for what the model wrote.

        Several are fields of one answer, any of which may rightly be the same in every row.
        """
        texts = [text for value in values for text in _texts_in(value)]
        whole = [as_json(texts).decode()] if len(texts) > 1 else []
        self.choices = list(map(Choice, whole + texts))

    def state_of(self, value: object) -> RowState | None:
        """Return the state of a whole reply, or None if the value is not one."""
        match value:
            case {"choices": _}:
                return self.state_of_a_chat(as_json(value))
            case {"object": _} | {"data": [dict(), *_]} | {"results": [dict(), *_]}:
                return self._state(read(Request("", self.request), Reply(200, as_json(value))))
            case {"content": list(blocks), "stop_reason": reason}:  # Anthropic's message
                return self._of_parts(blocks, reason)
            case {"output": {"message": {"content": list(blocks)}}, "stopReason": reason}:
                return self._of_parts(blocks, reason)  # Bedrock's Converse, and Nova's
            case {"generation": text, "stop_reason": reason}:  # Llama's, on Bedrock
                return self._of_parts([{"text": text}], reason)
            case {"candidates": candidates}:  # Gemini's
                return worst(map(self._of_a_candidate, objects_in(candidates)))
            case {"promptFeedback": {"blockReason": _}}:
                return RowState.FAILED
        return None

    def state_of_a_chat(self, reply: bytes) -> RowState:
        return self._state(read(Request(CHAT.path, self.request), Reply(200, reply)))

    def state_of_a_text(self, cell: str, finish_reason: str | None) -> RowState:
        """Judge a text that the model is known to have written.

        Several choices, tool calls or numbers do not fit a cell as they were, so their request
        says nothing about it.
        """
        request = self.request
        is_one_text = "input" not in request or "text" in request
        if not is_one_text or tools_of(request) or choices_asked_for(request) != 1:
            request = {}
        ending = None if (finish_reason or "").lower() in endings.CALLS_A_TOOL else finish_reason
        return self._judged(request, Choice(unescaped(cell), finish_reason=ending))

    def _of_a_candidate(self, candidate: Body) -> RowState:
        content = candidate.get("content")
        parts = content.get("parts") if isinstance(content, dict) else content
        return self._of_parts(
            parts, candidate.get("finishReason") or candidate.get("finish_reason")
        )

    def _of_parts(self, parts: object, finish_reason: object) -> RowState:
        """A part says something if it has text or is a call. A thought does not."""
        said = [
            part
            for part in objects_in(parts)
            if not (part.get("thought") or "thinking" in str(part.get("type")))
        ]
        reason = finish_reason if isinstance(finish_reason, str) else None
        others = [part for part in said if not isinstance(part.get("text"), str)]
        if any(part[key] for part in others for key in part.keys() - _NO_CALL):
            return failed_if(endings.interruption(reason) or endings.is_cut_off(reason))
        text = "".join(part["text"] for part in said if part not in others)
        return self._judged(self.request, Choice(text, [], reason))

    def _judged(self, request: Body, choice: Choice) -> RowState:
        answer = Answer(choices=[choice])
        set_fault(request, answer)
        return self._state(answer)

    def _state(self, answer: Answer) -> RowState:
        if answer.fault:
            return RowState.FAILED
        self.was_read = True
        self.choices = answer.choices
        if answer.model and isinstance(asked := self.request.get("model"), str):
            self.models = asked, answer.model
        return RowState.CUT_OFF if answer.is_cut_off else RowState.ANSWERED
