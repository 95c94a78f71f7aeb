"""A worker's end of its socket: one JSON object a line, in both directions.

The parent sends ``{"id", "op", ...}``, with the op ``load``, ``generate``, ``render``, ``score`` or
``reset``, and gets one answer with the same id. That to ``generate`` has ``reply``, the JSON that a
server would give, or else ``error``. While it is generating, the worker also sends
``{"gauges": ..., "tokens": N}``, where N counts all the tokens that it has worked on. Only a change
in N shows that the engine has not stalled.
"""

from __future__ import annotations

import json
import os
import queue
import re
import socket
import threading
from collections.abc import Sequence
from typing import Any

_WITHOUT_EFFECT = {
    "model",
    "stream",
    "stream_options",
    "user",
    "metadata",
    "store",
    "return_token_ids",
    "return_tokens_as_token_ids",
}
_NEUTRAL = {"n": 1, "logprobs": False}
_IN_BOTH = {
    "messages", "prompt", "max_tokens", "stop", "chat_template_kwargs", "temperature", "top_p",
    "top_k", "min_p", "seed", "repetition_penalty", "frequency_penalty", "presence_penalty",
}  # fmt: skip
Place = tuple[float, dict[int, float]]
"""A token's log probability, and those of the likeliest at its place by their ids."""
LEAST_LOGPROB = -9999.0
"""It stands for minus infinity and for NaN, which JSON cannot hold."""
Honoured = dict[str | None, set[str]]
"""The fields of a request that a worker honours, by its ``url``. Chats and completions lack one."""
TRANSFORMERS: Honoured = {None: _IN_BOTH}
VLLM: Honoured = {
    None: {
        *_IN_BOTH, "n", "min_tokens", "stop_token_ids", "ignore_eos", "response_format",
        "structured_outputs",
    },
    "/v1/embeddings": {"input", "dimensions", "encoding_format"},
    "/v1/score": {"text_1", "text_2", "queries", "documents", "items", "data_1", "data_2"},
    "/v1/rerank": {"query", "documents", "top_n"},
}  # fmt: skip


class Channel:
    """The socket arrives as standard input, because engines log to standard output."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._inbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self, timeout: float | None = None) -> dict[str, Any] | None:
        """Return the next request, or None after ``timeout``. Exit if the parent has gone."""
        try:
            request = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if request is None:
            raise SystemExit("The parent has closed its socket.")
        return request

    def backlog(self) -> int:
        return self._inbox.qsize()

    def answer(self, request: dict[str, Any], **fields: object) -> None:
        self.send(id=request["id"], **fields)

    def refuse(self, request: dict[str, Any], error: BaseException, **fields: object) -> None:
        self.answer(request, **fields, error=f"{type(error).__name__}: {error}")

    def send(self, **message: object) -> None:
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace")
        self._socket.sendall(line + b"\n")

    def _read(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self._inbox.put(json.loads(line))
        finally:
            self._inbox.put(None)


def options_of(body: dict[str, Any], honoured: Honoured) -> dict[str, Any]:
    """A request's fields that have an effect. One that we cannot honour is an error."""
    options = {
        "max_tokens" if name == "max_completion_tokens" else name: value
        for name, value in body.items()
        if name not in _WITHOUT_EFFECT and value is not None and value != _NEUTRAL.get(name)
    }
    if width_of(body):
        options = {name: options[name] for name in options if not name.endswith("logprobs")}
    if (url := options.pop("url", None)) not in honoured:
        raise ValueError(f"the engine does not serve {url}")
    if others := sorted(options.keys() - honoured[url]):
        raise ValueError(f"the engine cannot honour {', '.join(others)}")
    messages = options.get("messages")
    prompt = options.get("prompt")
    if not (url or isinstance(messages, list) or isinstance(prompt, str)):
        raise ValueError("the request needs a list of messages, or a prompt that is a string")
    return options


def width_of(body: dict[str, Any]) -> int:
    """Return how many log probabilities to report for each token. They come only by token id."""
    asked = body.get("top_logprobs") or body.get("logprobs") or 0
    return int(asked) if body.get("return_tokens_as_token_ids") else 0


class Speller:
    """Decodes an answer with the special tokens that mark a thought, and without the others."""

    def __init__(self, tokenizer: Any, keep: str) -> None:
        self._decode = tokenizer.decode
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(n for n, each in added.items() if each.special)}
        self._kept = {n for n in special if re.search(keep, tokenizer.decode([n]))}
        self._dropped = special - self._kept

    def has_a_mark(self, ids: Sequence[int]) -> bool:
        return not self._kept.isdisjoint(ids)

    def __call__(self, ids: Sequence[int]) -> str:
        return str(self._decode([n for n in ids if n not in self._dropped]))


def text_reply(
    body: dict[str, Any],
    prompt: Sequence[int],
    written: Sequence[tuple[str, str, Sequence[int]]],
    drawn: Sequence[Place] = (),
) -> dict[str, Any]:
    """Return the reply to a chat or a completion, from each choice's text, ending and token ids.

    ``drawn`` has the first choice's log probabilities.
    """
    choices = []
    for index, (text, finish_reason, ids) in enumerate(written):
        # As in vLLM's replies, stop_reason shows that "stop" at the last allowed token is true.
        choice: dict[str, Any] = {"index": index, "finish_reason": finish_reason}
        choice["stop_reason"] = None
        if "messages" in body:
            choice["message"] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
        if body.get("return_token_ids"):
            choice |= {"prompt_token_ids": list(prompt), "token_ids": list(ids)}
        choices.append(choice)
    if drawn:
        choices[0]["logprobs"] = {
            "token_logprobs": [own for own, _ in drawn],
            "top_logprobs": [{f"token_id:{n}": v for n, v in top.items()} for _, top in drawn],
        }
    count = sum(len(ids) for _, _, ids in written)
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
    return {"choices": choices, "usage": usage | {"total_tokens": len(prompt) + count}}


def rendered(body: dict[str, Any], tokenizer: Any) -> str | None:
    """Answer ``render``: the text of a chat request under the model's template."""
    try:
        text: str = tokenizer.apply_chat_template(
            body["messages"],
            add_generation_prompt=True,
            tokenize=False,
            **body.get("chat_template_kwargs") or {},
        )
    except Exception:  # The request itself will fail, and say why.
        return None
    return text
