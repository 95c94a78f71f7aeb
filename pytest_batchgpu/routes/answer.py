"""What a reply holds, in one form for every route."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.sketch import Floats, sketch_of

CUT_OFF = "length"
"""The finish reason of every choice that ran out of tokens, whatever its server called that."""
_LEAST_LISTED = 3
_MOST_LISTED = 20
_MOST_LISTED_IN_ALL = 8000


class ToolCall(Struct):
    name: str
    arguments: str
    """JSON, as the model wrote it."""


class Choice(Struct):
    text: str = ""
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    thought: str = ""
    """The reasoning, if the server gives it apart from the text."""


class Numbers(Struct):
    """An answer of embeddings or of scores, with a row for each."""

    kind: str
    rows: Floats
    ranking: list[int] | None = None
    """The document that each score belongs to, where only the best are given."""


class Place(Struct, array_like=True, gc=False):
    """The log probabilities at one token of a text."""

    own: float
    listed: dict[int, float]
    """Those of the likeliest tokens, by id. From a server that gives words, by a negative hash."""

    @property
    def is_likeliest(self) -> bool:
        return self.own >= max(self.listed.values(), default=0)


class Tokens(Struct):
    """The token ids of a prompt under its chat template, and of an answer to it."""

    prompt: Sequence[int]
    output: Sequence[int]
    replica: int | None = None
    model: str | None = None
    """The model that the request named. None stands for the engine's own."""
    drawn: list[Place] = []
    """For each token of ``output``, what the engine reported as it wrote it, if that was asked."""

    @property
    def width(self) -> int:
        """How many of the likeliest tokens a rescoring lists, also at each of the prompt's."""
        affordable = _MOST_LISTED_IN_ALL // (len(self.prompt) + len(self.output))
        return min(_MOST_LISTED, max(_LEAST_LISTED, affordable)) if self.drawn else 1


class Answer(Struct, kw_only=True):
    choices: list[Choice] = []
    numbers: Numbers | None = None
    fault: str | None = None
    """Why it does not count as an answer."""
    model_ran: bool = False
    """The model that was asked finished its work, so any ``fault`` is in what it read or wrote."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    model: str | None = None
    tokens: Tokens | None = None
    """If the request had ``return_token_ids``."""
    traces: list[str] = []
    """Texts by which it can be recognised in a job's output."""

    @property
    def comparable(self) -> list[Choice]:
        """Its choices, or else one whose text is the sketch of its numbers."""
        if self.numbers is None:
            return self.choices
        sketch = sketch_of(self.numbers.kind, self.numbers.rows, self.numbers.ranking)
        return [Choice(sketch, finish_reason="stop")]

    @property
    def text(self) -> str:
        """What is scored and compared: the ``text_of`` the first comparable choice."""
        return "".join(map(text_of, self.comparable[:1]))

    @property
    def is_cut_off(self) -> bool:
        return any(choice.finish_reason == CUT_OFF for choice in self.choices)


def text_of(choice: Choice) -> str:
    """Return a choice's text, or its tool calls as one JSON object."""
    if not choice.tool_calls:
        return choice.text
    first, *rest = (
        {"name": call.name, "arguments": _parsed(call.arguments)} for call in choice.tool_calls
    )
    return msgspec.json.encode(first | ({"then": rest} if rest else {})).decode()


def _parsed(arguments: str) -> object:
    try:
        return decode(arguments.strip() or "{}", object)
    except ValueError:
        return arguments
