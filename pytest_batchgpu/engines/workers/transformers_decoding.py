"""Makes transformers choose tokens as vLLM does, from the same settings and the same defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_batchgpu.engines.workers.channel import LEAST_LOGPROB, Place
else:
    from channel import LEAST_LOGPROB

_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
DECODING = ("temperature", "top_p", "top_k", "min_p", "seed", *_PENALTIES)


def defaults_of(generation_config: Any) -> dict[str, Any]:
    """Return only what the model's own file sets. transformers would add a top-k of 50."""
    own = generation_config.to_diff_dict()
    return {name: own[name] for name in DECODING if own.get(name) is not None}


def arguments_for(sampling: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``generate``. ``Penalties`` does the penalties."""
    import torch

    if "seed" in sampling:
        torch.manual_seed(sampling["seed"])
    arguments = {"do_sample": False, "repetition_penalty": 1.0}
    if (temperature := float(sampling.get("temperature", 1))) <= 0:
        return arguments
    return arguments | {
        "do_sample": True,
        "temperature": temperature,
        "top_p": float(sampling.get("top_p", 1)),
        "top_k": max(0, sampling.get("top_k", 0)),
        "min_p": sampling.get("min_p") or None,
    }


class Penalties:
    """A logits processor. The one in transformers would also penalise the token that pads a row."""

    def __init__(self, sampling: dict[str, Any], prompts: list[list[int]]) -> None:
        self._sizes = [sampling.get(name, none) for name, none in _PENALTIES.items()]
        self._prompts = prompts
        self._width = max(map(len, prompts))
        self.raw: Any = None
        """The latest logits, as the model gave them."""

    def __call__(self, so_far: Any, logits: Any) -> Any:
        self.raw = logits
        if self._sizes == list(_PENALTIES.values()):
            return logits
        repetition, frequency, presence = self._sizes
        written = so_far[:, self._width :]
        counts = logits.new_zeros(logits.shape).scatter_add(
            1, written, logits.new_ones(written.shape)
        )
        seen = counts > 0
        for row, prompt in enumerate(self._prompts):
            seen[row, prompt] = True
        lowered = (logits / repetition).where(logits > 0, logits * repetition).where(seen, logits)
        return lowered - frequency * counts - presence * (counts > 0)


def places(logits: Any, chosen: Any, width: int) -> list[Place]:
    """Return the log probabilities of each row's ``chosen`` token, and of its likeliest ones."""
    values = logits.float().log_softmax(-1).nan_to_num(LEAST_LOGPROB, neginf=LEAST_LOGPROB)
    own = values.gather(1, chosen[:, None])[:, 0].tolist()
    best, ids = (each.tolist() for each in values.topk(width))
    return [(mine, dict(zip(*listed))) for mine, *listed in zip(own, ids, best)]  # noqa: B905
