"""Reads SageMaker Batch Transform's NAME.out, which answers the input NAME in order."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_batchgpu.audit.outputs import OutputReader
from pytest_batchgpu.audit.replies import Replies, RowState
from pytest_batchgpu.audit.tally import Tally
from pytest_batchgpu.audit.values import state_of
from pytest_batchgpu.files.lines import MAX_LINE, read_lines
from pytest_batchgpu.files.row import Row, as_id
from pytest_batchgpu.routes.answer import Choice

_Result = tuple[str | None, RowState | None, list[Choice]]
"""The id that it names, its state unless it is torn, and what the model wrote."""
_TORN = object()
_SPACE = re.compile(r"\s*")


def tally_in_order(file: Path, ids: list[str], reader: OutputReader, tally: Tally) -> int:
    """Tally the Nth result as the Nth id's answer, and return the number of torn ones.

    A result that names a record is that record's. One call may have answered several, in a list.
    """
    calls: list[_Result] = []
    pieces: list[_Result] = []

    def read(value: object, position: int) -> _Result:
        fields = value if isinstance(value, dict) else {}
        own = as_id(Row("", fields).get(*reader.id_fields))
        own = own if own in tally else None
        id_ = own or (ids[position] if position < len(ids) else "")
        replies = Replies(reader.request_of(id_))
        state = state_of(output := fields.get("SageMakerOutput", value), replies)
        if not replies.was_read:
            replies.take_as_choices([output])
        return own, None if value is _TORN else state, replies.choices

    for value in _values(file):
        calls.append(read(value, len(calls)))
        listed = value.get("predictions") if isinstance(value, dict) else value
        if isinstance(listed, list):
            pieces += [read(each, position) for position, each in enumerate(listed, len(pieces))]
        else:
            pieces.append(calls[-1])
    results = pieces if len(calls) < len(pieces) == len(ids) else calls
    for position, (own, state, choices) in enumerate(results):
        if state is not None:
            in_order = ids[position] if position < len(ids) else f"{file.name}:{position}"
            replies = Replies(reader.request_of(own or in_order))
            replies.choices = choices
            tally.add(own or in_order, reader.checked_state(own or in_order, state, replies))
    return sum(state is None for _, state, _ in results)


def _values(file: Path) -> Iterator[object]:
    """Yield each line, or each JSON value. By default, SageMaker puts nothing between them."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    for piece in read_lines(file, damaged_ok=True, split_long=True):
        text = text + piece
        place = 0
        while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            if text[place] not in '{["' or _is_csv(text, place):
                yield text[place:]
                place = len(text)
                break
            try:
                value, place = decode(text, place)
            except (ValueError, RecursionError):
                break
            yield value
        text = text[place:]
        if text and (text.endswith("\n") or len(text) > MAX_LINE):
            yield _TORN
            text = ""
    if text:
        yield _TORN


def _is_csv(text: str, place: int) -> bool:
    return place == 0 and text.startswith('"') and text.endswith("\n")
