"""Feeds requests to vLLM's Python engine one by one, so that each succeeds or fails alone."""

from __future__ import annotations

import json
import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_batchgpu.engines.workers.channel import (
        LEAST_LOGPROB,
        VLLM,
        Channel,
        Place,
        Speller,
        options_of,
        rendered,
        text_reply,
        width_of,
    )
    from pytest_batchgpu.engines.workers.vllm_pooling import answer_all
    from pytest_batchgpu.engines.workers.weights import commit_of
else:
    from channel import (
        LEAST_LOGPROB,
        VLLM,
        Channel,
        Speller,
        options_of,
        rendered,
        text_reply,
        width_of,
    )
    from vllm_pooling import answer_all
    from weights import commit_of

GAUGE_INTERVAL_S = 0.05


class Worker:
    def __init__(self, channel: Channel, load: dict[str, Any]) -> None:
        try:
            import vllm
        except ModuleNotFoundError as error:
            sys.exit(f"{error}. Install pytest-batchgpu[vllm], or set engine_python.")
        self.vllm = vllm
        self.channel = channel
        load["args"].pop("device", None)  # A build of vLLM has only one.
        self.adapters = _adapters(load["args"].pop("lora_modules", None) or [])
        # Its own figures, and each request's timings, exist only with the statistics on.
        self.llm = vllm.LLM(model=load["model"], **{"disable_log_stats": False, **load["args"]})
        self.has_gauges = not load["args"].get("disable_log_stats")
        self.running: dict[str, dict[str, Any]] = {}
        self.gauged_at = 0.0
        config = self.llm.llm_engine.vllm_config
        self.defaults = config.model_config.get_diff_sampling_param()
        self.spell = Speller(self.llm.get_tokenizer(), load["keep"])
        channel.answer(
            load,
            defaults=self.defaults,
            cache_config={name: str(value) for name, value in vars(config.cache_config).items()},
            models=[load["model"], *self.adapters] if self.adapters else [],
            version=vllm.__version__,
            revision=commit_of(load["model"], load["args"].get("revision")),
            context_limit=config.model_config.max_model_len,
            cache_tokens=config.cache_config.kv_cache_size_tokens,
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            device=str(config.device_config.device_type),
        )

    def serve(self) -> None:
        while True:
            pooled: list[dict[str, Any]] = []
            while request := self.channel.receive(0 if self.running or pooled else None):
                if request["op"] == "reset":
                    self.channel.answer(request, done=self.llm.reset_prefix_cache())
                elif request["op"] == "render":
                    text = rendered(request["body"], self.llm.get_tokenizer())
                    self.channel.answer(request, text=text)
                elif "url" in request.get("body", ()):
                    pooled.append(request)
                else:
                    self.admit(request)
            if pooled:
                answer_all(self.llm, pooled, self.adapters, self.channel)
            if not self.running:
                continue
            for output in self.llm.llm_engine.step():
                if output.finished:
                    self.finish(output)
            if self.has_gauges and time.monotonic() > self.gauged_at + GAUGE_INTERVAL_S:
                self.send_gauges()

    def admit(self, request: dict[str, Any]) -> None:
        try:
            [name] = self.to_score(request) if request["op"] == "score" else self.to_answer(request)
        except Exception as error:
            if type(error).__name__ == "EngineDeadError":
                raise
            self.channel.refuse(request, error)
        else:
            self.running[name.partition("-")[0]] = request  # Outputs drop the random suffix.

    def to_answer(self, request: dict[str, Any]) -> Any:
        options = options_of(request["body"], VLLM)
        messages = options.pop("messages", None)
        prompt = options.pop("prompt", None)
        template = options.pop("chat_template_kwargs", None)
        params = self.sampling_params(options | {"logprobs": width_of(request["body"]) or None})
        how = {"use_tqdm": False, "lora_request": self.adapters.get(request["body"].get("model"))}
        if messages is None:
            return self.llm.enqueue(prompt, params, **how)
        return self.llm.enqueue_chat(messages, params, chat_template_kwargs=template, **how)

    def to_score(self, request: dict[str, Any]) -> Any:
        params = self.vllm.SamplingParams(
            max_tokens=1, temperature=0, prompt_logprobs=request["width"]
        )
        prompt = {"prompt_token_ids": request["prompt"] + request["output"]}
        return self.llm.enqueue(prompt, params, self.adapters.get(request["model"]), use_tqdm=False)

    def sampling_params(self, options: dict[str, Any]) -> Any:
        """Like the server: the model's own defaults, and no limit on tokens unless one is set."""
        from vllm.sampling_params import StructuredOutputsParams

        shape = options.pop("response_format", {"type": "text"})
        if "structured_outputs" in options:
            options["structured_outputs"] = StructuredOutputsParams(**options["structured_outputs"])
        elif shape["type"] == "json_object":
            options["structured_outputs"] = StructuredOutputsParams(json_object=True)
        elif shape["type"] != "text":
            schema = shape["json_schema"]["schema"]
            options["structured_outputs"] = StructuredOutputsParams(json=schema)
        return self.vllm.SamplingParams(**{"max_tokens": None, **self.defaults, **options})

    def finish(self, output: Any) -> None:
        request = self.running.pop(output.request_id)
        answers = output.outputs
        if request["op"] == "score":
            places = (output.prompt_logprobs or [])[len(request["prompt"]) :]
            self.channel.answer(request, scores=list(map(_score, request["output"], places)))
            return
        written = [(self.text_of(each), each.finish_reason, each.token_ids) for each in answers]
        drawn = list(map(_place, answers[0].token_ids, answers[0].logprobs or ()))
        self.channel.answer(
            request,
            reply=text_reply(request["body"], output.prompt_token_ids, written, drawn),
            first_token_at=output.metrics.first_token_ts if output.metrics else None,
        )

    def text_of(self, answer: Any) -> str:
        if not self.spell.has_a_mark(answer.token_ids):
            return str(answer.text)
        text = self.spell(answer.token_ids)
        stop = answer.stop_reason
        return text.rpartition(stop)[0] if isinstance(stop, str) and stop in text else text

    def send_gauges(self) -> None:
        values: dict[str, list[float]] = {}
        for metric in self.llm.get_metrics():
            if hasattr(metric, "value"):
                values.setdefault(metric.name, []).append(metric.value)
        self.gauged_at = time.monotonic()
        preemptions = values.get("vllm:num_preemptions")
        running = round(sum(values["vllm:num_requests_running"]))
        gauges = {
            "running": running,
            # vLLM's own count leaves out the requests that arrived during its last pass.
            "waiting": max(0, len(self.running) + self.channel.backlog() - running),
            "kv_cache": max(values.get("vllm:kv_cache_usage_perc", []), default=None),
            "preemptions": round(sum(preemptions)) if preemptions else None,
        }
        tokens = sum(values["vllm:prompt_tokens"] + values["vllm:generation_tokens"])
        self.channel.send(gauges=gauges, tokens=round(tokens))


def _adapters(modules: str | list[str]) -> dict[str | None, Any]:
    """Read LoRA adapters as ``vllm serve`` takes them: NAME=PATH, or JSON with name and path."""
    from vllm.lora.request import LoRARequest

    adapters: dict[str | None, Any] = {}
    for number, each in enumerate([modules] if isinstance(modules, str) else modules, 1):
        fields = json.loads(each) if each.startswith("{") else {}
        name, path = (fields["name"], fields["path"]) if fields else each.split("=", 1)
        adapters[name] = LoRARequest(name, number, path)
    return adapters


def _place(token: int, candidates: dict[int, Any]) -> Place:
    listed = {id_: max(LEAST_LOGPROB, each.logprob) for id_, each in candidates.items()}
    return listed.get(token, LEAST_LOGPROB), listed


def _score(token: int, candidates: dict[int, Any]) -> tuple[str, float, str, Place]:
    own, listed = place = _place(token, candidates)
    best = max(listed, key=listed.__getitem__)
    word, likeliest = (candidates[each].decoded_token or "" for each in (token, best))
    return word, listed[best] - own, likeliest, place


if __name__ == "__main__":
    parent = Channel()
    Worker(parent, parent.receive() or {}).serve()
