"""How a request has its tokens chosen, which decides how they can be checked against the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_batchgpu.routes.exchange import objects_in

_NO_PENALTY = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_MASKS = {
    "response_format", "structured_outputs", "tools", "tool_choice", "functions", "function_call",
    "parallel_tool_calls",
}  # fmt: skip
_UNDERSTOOD = {
    "messages", "prompt", "max_tokens", "max_completion_tokens", "stop", "stop_token_ids", "seed",
    "temperature", "top_p", "top_k", "min_p", "n", "chat_template_kwargs", "reasoning_effort",
    "user", "metadata", "model", "store", "logprobs", "top_logprobs", "skip_special_tokens",
    "ignore_eos", *_NO_PENALTY, *_MASKS,
}  # fmt: skip


class Decoding(NamedTuple):
    temperature: float
    top_p: float | None
    top_k: int | None
    min_p: float | None
    """These three are None if the request leaves them to defaults that are not known."""
    is_penalised: bool | None
    """Tokens that the text already has are made less likely. None if unknown defaults may do so."""
    is_masked: bool
    """A grammar may forbid some tokens."""
    is_steered: bool
    """Something else moves its choice, such as a bias, so its draws cannot be checked."""
    is_seeded: bool

    @classmethod
    def of(cls, body: Mapping[str, Any], defaults: Mapping[str, Any] | None) -> "Decoding":
        """``defaults`` are the model's own, if the engine knows them."""
        given = {name: value for name, value in body.items() if value is not None}
        if given.get("response_format") == {"type": "text"}:
            del given["response_format"]
        numbers = {
            name: value
            for name, value in {**(defaults or {}), **given}.items()
            if isinstance(value, int | float)
        }
        penalties = [numbers.get(name, none) - none for name, none in _NO_PENALTY.items()]
        is_known = defaults is not None
        is_stated = is_known or numbers.keys() >= _NO_PENALTY.keys()
        if is_known:
            numbers = {"top_p": 1, "top_k": 0, "min_p": 0} | numbers
        return cls(
            temperature=numbers.get("temperature", 1),
            top_p=numbers.get("top_p"),
            top_k=int(numbers["top_k"]) if "top_k" in numbers else None,
            min_p=numbers.get("min_p"),
            is_penalised=any(penalties) or (False if is_stated else None),
            is_masked=not _MASKS.isdisjoint(given),
            is_steered=(
                not given.keys() <= _UNDERSTOOD
                or min(penalties) < 0
                or not (is_known or "temperature" in numbers)
            ),
            is_seeded="seed" in given,
        )

    def assuming_no_penalty(self) -> "Decoding":
        """For a server whose answers have shown that its unknown defaults hold no penalty."""
        return self._replace(is_penalised=bool(self.is_penalised))

    @property
    def is_plain(self) -> bool:
        """Whether it surely takes the likeliest token, so that its ids are enough to score it."""
        return self.takes_the_likeliest and self.is_penalised is False

    @property
    def takes_the_likeliest(self) -> bool:
        """Whether nothing that is known keeps it from always taking the model's likeliest token."""
        return self.temperature == 0 and not (
            self.is_penalised or self.is_masked or self.is_steered
        )


def is_all_text(body: Mapping[str, Any]) -> bool:
    """Whether token ids alone can stand for its prompt. They cannot for an image or a sound."""
    turns = objects_in(body.get("messages"))
    return all("text" in part for turn in turns for part in objects_in(turn.get("content")))
