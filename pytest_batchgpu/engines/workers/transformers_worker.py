"""Packs the waiting requests into one ``generate`` call, and answers each as its row ends."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_batchgpu.engines.workers.channel import (
        TRANSFORMERS,
        Channel,
        Place,
        Speller,
        options_of,
        rendered,
        text_reply,
        width_of,
    )
    from pytest_batchgpu.engines.workers.transformers_decoding import (
        DECODING,
        Penalties,
        arguments_for,
        defaults_of,
        places,
    )
    from pytest_batchgpu.engines.workers.weights import commit_of
else:
    from channel import TRANSFORMERS, Channel, Speller, options_of, rendered, text_reply, width_of
    from transformers_decoding import DECODING, Penalties, arguments_for, defaults_of, places
    from weights import commit_of

try:
    import torch
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f"{error}. Install pytest-batchgpu[cpu], or set engine_python.")

GATHER_S = 0.03
"""A batch starts once no further request has come for this long."""


@dataclass
class Generation:
    request: dict[str, Any]
    prompt: list[int]
    max_tokens: int
    stops: list[str]
    sampling: dict[str, Any]
    """Requests can share a batch only if this agrees."""
    drawn: list[Place] = field(default_factory=list)
    first_token_at: float | None = None
    done: bool = False


class Worker:
    def __init__(self, channel: Channel, load: dict[str, Any]) -> None:
        self.channel = channel
        self.tokens = 0
        args = dict(load["args"])
        # On a machine with a GPU, a torch that cannot use it fails here and does not fall back.
        on_gpu = os.environ.get("BATCHGPU_EXPECT_GPU") or torch.cuda.is_available()
        self.device = args.pop("device", "cuda" if on_gpu else "cpu")
        self.max_batch = args.pop("max_num_seqs", None)
        context_limit = args.pop("max_model_len", None)
        args.setdefault("dtype", "float32" if self.device == "cpu" else "auto")
        shared = {key: args[key] for key in ("revision", "trust_remote_code") if key in args}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(load["model"], **shared)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(load["model"], **args).eval()
        if "device_map" not in args:
            self.model.to(self.device)
        config = self.model.config.get_text_config()
        self.context_limit = context_limit or getattr(config, "max_position_embeddings", None)
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.ends = {*ends, self.tokenizer.eos_token_id} - {None}
        self.defaults = defaults_of(self.model.generation_config)
        self.spell = Speller(self.tokenizer, load["keep"])
        channel.answer(
            load,
            defaults=self.defaults,
            version=transformers.__version__,
            revision=commit_of(load["model"], args.get("revision")),
            context_limit=self.context_limit,
            device=self.model.device.type,
            dtype=str(self.model.dtype).removeprefix("torch."),
        )

    def serve(self) -> None:
        waiting: list[Generation] = []
        while True:
            while request := self.channel.receive(GATHER_S if waiting else None):
                if request["op"] == "reset":
                    self.channel.answer(request, done=True)  # It keeps no cache between batches.
                    continue
                if request["op"] == "render":
                    self.channel.answer(request, text=rendered(request["body"], self.tokenizer))
                    continue
                try:
                    if request["op"] == "score":
                        self.channel.answer(request, scores=self.score(request))
                    else:
                        waiting.append(self.admit(request))
                except Exception as error:
                    self.channel.refuse(request, error)
            alike = [each for each in waiting if each.sampling == waiting[0].sampling]
            batch = alike[: self.max_batch]
            self.generate(batch, left_out=len(waiting) - len(batch))
            waiting = [each for each in waiting if not each.done]

    def score(self, request: dict[str, Any]) -> list[tuple[str, float, str, Place]]:
        output = request["output"]
        device = self.model.device
        if max(output) >= self.model.get_input_embeddings().num_embeddings:
            raise ValueError("a token is not in the vocabulary")  # On CUDA it would be fatal.
        with torch.inference_mode():
            tokens = torch.tensor([request["prompt"] + output[:-1]], device=device)
            found = self.model(tokens, logits_to_keep=len(output), use_cache=False)
            chosen = torch.tensor(output, device=device)
            scored = places(found.logits[0, -len(output) :], chosen, request["width"])
        spell = self.tokenizer.decode
        rows = []
        for token, (own, listed) in zip(output, scored):  # noqa: B905
            best = max(listed, key=listed.__getitem__)
            rows.append((spell([token]), listed[best] - own, spell([best]), (own, listed)))
        return rows

    def admit(self, request: dict[str, Any]) -> Generation:
        options = options_of(request["body"], TRANSFORMERS)
        if "messages" not in options:
            prompt = self.tokenizer.encode(options["prompt"])
        elif self.tokenizer.chat_template is None:
            raise ValueError("the model has no chat template; set prompt.chat = false")
        else:
            text = self.tokenizer.apply_chat_template(
                options["messages"],
                add_generation_prompt=True,
                tokenize=False,
                **options.get("chat_template_kwargs", {}),
            )
            prompt = self.tokenizer.encode(text, add_special_tokens=False)
        room = self.context_limit - len(prompt) if self.context_limit else 2**20
        if room < 1 or not prompt:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, and the context holds {self.context_limit}"
            )
        stops = options.get("stop", [])
        return Generation(
            request,
            prompt,
            max_tokens=max(1, min(int(options.get("max_tokens", room)), room)),
            stops=[stops] if isinstance(stops, str) else [str(stop) for stop in stops],
            sampling=self.defaults | {name: options[name] for name in DECODING if name in options},
        )

    def generate(self, batch: list[Generation], left_out: int) -> None:
        width = max(len(each.prompt) for each in batch)
        pad = self.tokenizer.pad_token_id or min(self.ends, default=0)
        tokens = [[pad] * (width - len(each.prompt)) + each.prompt for each in batch]
        mask = [[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in batch]

        def send_gauges() -> None:
            # A row that has ended keeps its place in the batch until the last one does.
            gauges = {"running": len(batch), "waiting": left_out + self.channel.backlog()}
            self.channel.send(gauges=gauges, tokens=self.tokens)

        penalties = Penalties(batch[0].sampling, [each.prompt for each in batch])
        listed = max(width_of(each.request["body"]) for each in batch)

        def after_each_token(so_far: Any, _scores: Any, **_: Any) -> Any:
            if listed:
                for each, place in zip(batch, places(penalties.raw, so_far[:, -1], listed)):  # noqa: B905
                    if width_of(each.request["body"]) and not each.done:
                        each.drawn.append(place)
            self.tokens += sum(not each.done for each in batch)
            send_gauges()
            for each, generated in zip(batch, so_far[:, width:].tolist()):  # noqa: B905
                if not each.done:
                    self.advance(each, generated)
            return torch.tensor([each.done for each in batch], device=so_far.device)

        send_gauges()  # Reading the prompts can take longer than all the rest.
        try:
            self.model.generate(
                torch.tensor(tokens, device=self.model.device),
                attention_mask=torch.tensor(mask, device=self.model.device),
                max_new_tokens=max(each.max_tokens for each in batch),
                pad_token_id=pad,
                stopping_criteria=transformers.StoppingCriteriaList([after_each_token]),
                logits_processor=transformers.LogitsProcessorList([penalties]),
                **arguments_for(batch[0].sampling),
            )
            failure: Exception = RuntimeError("generation stopped before the answer ended")
        except Exception as error:  # Out of memory, above all: the next batch may still fit.
            failure = error.with_traceback(None)
        for each in batch:
            if not each.done:
                each.done = True
                self.channel.refuse(each.request, failure, status=500)

    def advance(self, generation: Generation, generated: list[int]) -> None:
        generation.first_token_at = generation.first_token_at or time.monotonic()
        ended = generated[-1] in self.ends
        full = len(generated) >= generation.max_tokens
        if not (ended or full or generation.stops):
            return
        text = self.spell(generated)
        cuts = [text.index(stop) for stop in generation.stops if stop in text]
        if ended or full or cuts:
            generation.done = True
            finish_reason = "stop" if ended or cuts else "length"
            written = text[: min(cuts, default=None)], finish_reason, generated
            self.channel.answer(
                generation.request,
                reply=text_reply(
                    generation.request["body"], generation.prompt, [written], generation.drawn
                ),
                first_token_at=generation.first_token_at,
            )


if __name__ == "__main__":
    parent = Channel()
    Worker(parent, parent.receive() or {}).serve()
