"""Token scores on sampled and constrained answers from real vLLM: ``collect FILE``, ``judge FILE``.

``collect`` saves answers and their rescorings, and ``judge`` resamples them. ``draws LOG`` sends
other settings than the gate is told.
"""

import asyncio
import pickle
import random
import sys
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.analysis.draws import count_draws
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.margins import Control, corrupt_records, drift
from pytest_batchgpu.checks.sampling import as_asked
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.evidence.margins import Draws, Scored
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.routes.answer import Place
from pytest_batchgpu.routes.decoding import Decoding
from pytest_batchgpu.routes.logprobs import asking_for_logprobs
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.stages.token_scores import token_margins
from tests.benchmarks.common import VLLM_ARGUMENTS, show, vllm_settings
from tests.evidence import last_stage
from tests.support import MODEL

HEALTHY, FAULTY, TOKENS, TRIALS = 64, 32, 32, 500
DEFAULTS = {"repetition_penalty": 1.1}
ORDER = {
    "type": "object",
    "properties": {"item": {"type": "string", "maxLength": 12}, "count": {"type": "integer"}},
    "required": ["item", "count"],
    "additionalProperties": False,
}
NO_PENALTY = {"repetition_penalty": 1}
TOOL = {"type": "function", "function": {"name": "order", "parameters": ORDER}}
REQUESTS = {
    "temperature 0.7, top-p 0.9": NO_PENALTY | {"temperature": 0.7, "top_p": 0.9},
    "temperature 1": NO_PENALTY | {"temperature": 1},
    "the model's penalty of 1.1": {"temperature": 0},
    "a JSON schema": NO_PENALTY
    | {"temperature": 0.7, "structured_outputs": {"json": ORDER, "disable_any_whitespace": True}},
    "a tool call": NO_PENALTY | {"temperature": 0, "tools": [TOOL], "tool_choice": TOOL},
}
SENT_INSTEAD = {
    "as asked": {},
    "temperature 1": {"temperature": 1},
    "temperature 0": {"temperature": 0},
    "no top-p": {"top_p": 1},
}
NAMES, ITEMS = ["Ada", "Ben", "Chloe", "Dev", "Eva"], ["pens", "lamps", "chairs", "books", "cups"]
JUDGE = Judge.of(last_stage(through=3))


def request(options, n, shift=0):
    chance = random.Random(n)
    order = (
        f"{chance.choice(NAMES)} ordered {chance.randrange(12, 80) + shift} {chance.choice(ITEMS)}"
    )
    chat = [{"role": "user", "content": f"{order}. Write down what was ordered, and how many."}]
    return asking_for_logprobs(
        {
            "messages": chat,
            "max_tokens": 2 * TOKENS if "tools" in options else TOKENS,
            "return_token_ids": True,
        }
        | options
    )


async def started(log, **settings):
    engine = build_engine(validate(settings), SpawnOptions(log), GpuInfo())
    await engine.start()
    return engine


async def answers_by_fault(engine, options):
    async def written(numbers, shift=0):
        bodies = [request(options, n, shift) for n in numbers]
        return [each.tokens for each in await asyncio.gather(*map(engine.complete, bodies))]

    healthy = await written(range(HEALTHY))
    assert all(each.drawn for each in healthy)
    shifted = await written(range(FAULTY), shift=7)
    chance = random.Random(0)

    def with_a_wrong_token(tokens):
        """It ends there, so that no later token gives it away."""
        end = chance.randrange(len(tokens.output))
        output = [*tokens.output[:end], chance.randrange(100, 49000)]
        return structs.replace(tokens, output=output, drawn=tokens.drawn[: end + 1])

    return {
        "healthy": healthy,
        "another number": [
            structs.replace(wrong, prompt=right.prompt)
            for right, wrong in zip(healthy, shifted, strict=False)
            if options["temperature"] or wrong.output != right.output
        ],
        "a wrong token": list(map(with_a_wrong_token, healthy[:FAULTY])),
    }


async def collect(file):
    arguments = VLLM_ARGUMENTS | {"dtype": "bfloat16", "override_generation_config": DEFAULTS}
    arguments |= {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    log = file.with_suffix(".log")
    engines = {
        "itself": await started(log, **vllm_settings("vllm-serve") | {"engine_args": arguments}),
        "float32": await started(log, engine="transformers", model=MODEL),
    }
    saved = {}
    try:
        for name, options in REQUESTS.items():
            for fault, answers in (await answers_by_fault(engines["itself"], options)).items():
                for scorer, engine in engines.items():
                    if scorer == "itself" and name != "a JSON schema":
                        continue  # It agrees with its own decoding exactly, and is slow.
                    scores = await asyncio.gather(*map(engine.score, answers))
                    saved[name, scorer, fault] = list(zip(answers, scores, strict=True))
            file.write_bytes(pickle.dumps(saved))
    finally:
        for engine in engines.values():
            await engine.stop()


def honestly_reported(tokens, scores):
    """The sampler itself chose the wrong token, and reports its true log probability."""
    last = Place(scores[-1].place.own, tokens.drawn[-1].listed)
    return structs.replace(tokens, drawn=[*tokens.drawn[:-1], last]), scores


def alarms(healthy, corrupt=(), share=0.0, spikes=0.0):
    """Judge steps of 500 records against the 550 controls that the default stage 3 has.

    A verdict that wants more controls gets one more round of them.

    Like a mixture of experts, a share ``spikes`` of all records have one token that is far off.
    """
    chance, count = random.Random(0), 0
    usual = {id(each): Scored.of("", each, by_logprobs=True) for each in [*healthy, *corrupt]}

    def scored(n, margins):
        if chance.random() >= spikes:
            return structs.replace(usual[id(margins)], id=str(n))
        spiked = list(margins)
        spiked[chance.randrange(len(margins))] = chance.uniform(3, 25)
        return Scored.of(str(n), spiked, by_logprobs=True)

    for _ in range(TRIALS):
        bad = chance.choices(corrupt, k=round(500 * share)) if share else []
        loaded = chance.choices(healthy, k=500 - len(bad)) + bad
        step = Step(name="main", batch_size=256, ids=[], scores=[*map(scored, range(500), loaded)])
        controls = []
        for size in (550, 1100):
            controls += map(
                scored, range(500 + len(controls), 500 + size), chance.choices(healthy, k=size)
            )
            control = Control.of(controls, "", None)
            verdict = JUDGE([*corrupt_records(step, control), drift(step, control)])
            if "controls" not in verdict.wants:
                break
        count += verdict.failed
    return f"{count / TRIALS:.1%}"


def judge(file):
    saved = pickle.loads(file.read_bytes())
    faults = ["another number", "a wrong token", "reported as it was"]
    table, margins = [["request", "rescored by", "false alarms", *faults]], {}
    for name, scorer in dict.fromkeys(key[:2] for key in saved):
        decoding = Decoding.of(REQUESTS[name], DEFAULTS)
        wrong = saved[name, scorer, "a wrong token"]
        saved[name, scorer, faults[-1]] = [honestly_reported(*each) for each in wrong]
        healthy, *corrupt = margins[name, scorer] = [
            [token_margins(*each, decoding) for each in saved[name, scorer, fault]]
            for fault in ["healthy", *faults]
        ]
        table.append([name, scorer, alarms(healthy), *(alarms(healthy, c, 0.02) for c in corrupt)])
    show(*table)

    name = next(iter(REQUESTS))
    healthy, *corrupt = margins[name, "float32"]
    table = [["records with a spike", "false alarms", *(f"5%: {fault}" for fault in faults[:2])]]
    for spikes in (0.001, 0.005, 0.02, 0.05, 0.15, 0.33):
        caught = [alarms(healthy, each, 0.05, spikes) for each in corrupt[:2]]
        table.append([spikes, alarms(healthy, spikes=spikes), *caught])
    show(*table)


async def draws(log):
    """This vLLM's rescoring agrees with its decoding exactly, so that stands in for it."""
    asked = next(iter(REQUESTS.values()))
    engine = await started(log, **vllm_settings())
    try:
        for name, sent in SENT_INSTEAD.items():
            found = Draws()
            bodies = [request(asked | sent, n) for n in range(250)]
            for answer in await asyncio.gather(*map(engine.complete, bodies)):
                count_draws(found, answer.tokens, answer.tokens.drawn, Decoding.of(asked, {}))
            findings = list(as_asked(found, at_the_smallest_batch=True))
            verdict = JUDGE(findings)
            print(
                name, verdict.verdict, verdict.message, [f.chance() for f in findings], flush=True
            )
    finally:
        await engine.stop()


if __name__ == "__main__":
    command, path = {f.__name__: f for f in (collect, judge, draws)}[sys.argv[1]], Path(sys.argv[2])
    judge(path) if command is judge else asyncio.run(command(path))
