"""The fidelity gate on a real small model.

Its commands are healthy ENGINE DTYPE [RECORDS], corrupt, versions, sampled_versions and cost.
"""

import itertools
import json
import random
import shutil
import sys

from msgspec import structs

from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.margins import Control, corrupt_records, drift
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.reader import read_run
from tests.benchmarks import damage
from tests.benchmarks.common import VLLM_ARGUMENTS, scratch_project, show, vllm_settings
from tests.evidence import last_stage
from tests.support import MODEL, stages

TRIALS, RECORDS, CONTROLS, TOKENS = 2000, 500, 550, 32
JUDGE = Judge.of(last_stage(through=3))
TASKS = "Describe|Explain|Write a story about|Write an advert for|Give advice on"
PLACES = "Japan|winter|the desert|a big city|the year 1900|a village|space|a school|Peru|the rain"
THINGS = "bread|bicycles|gardens|music|doctors|trains|football|coffee|bridges|newspapers"
QUESTIONS = [
    f"{task} {thing} in {place}."
    for task, place, thing in itertools.product(*(s.split("|") for s in (TASKS, PLACES, THINGS)))
]
ON_TRANSFORMERS = {"engine": "transformers", "model": MODEL, "engine_args": {"dtype": "bfloat16"}}
SCORING = """
import json, pathlib
from pytest_batchgpu.engines.protocol import Tokens

def test_it(warm_engine):
    file = pathlib.Path("answers.json")
    scores = [warm_engine.score([Tokens(*each)])[0] for each in json.loads(file.read_text())]
    file.write_text(json.dumps([[score.margin for score in each] for each in scores]))
"""


def open_questions(project, **gates):
    return {
        "dataset": project.write("d.jsonl", [{"question": each} for each in QUESTIONS]),
        "max_tokens": TOKENS,
        "gates": {"max_truncated": 1} | gates,
    }


def healthy(project, engine, dtype, records=RECORDS):
    """Run the records at batch 10 and 100, with time to score them all, and then resample them."""
    settings = ON_TRANSFORMERS | {"engine_args": {"dtype": dtype}}
    if engine != "transformers":
        settings = vllm_settings(engine) | {"engine_args": VLLM_ARGUMENTS | {"dtype": dtype}}
    plan = stages((int(records), 10), (int(records), 100))
    settings |= {"stage": plan, "fidelity": {"time_share": 100}}
    run = project.gate("-k", "fidelity", **settings, **open_questions(project))
    print(run.expect(0).gate("fidelity", 2)["message"])
    control, loaded = (stage.steps[-1] for stage in read_run(run.folder).stages)
    worst = max(each.worst for each in control.scores + loaded.scores)
    alarms = failure_rate(control, loaded, [])
    show(
        ["engine", "dtype", "answers changed", "worst margin", "false alarms"],
        [engine, dtype, len(loaded.scores), worst, f"{alarms:.2%}"],
    )
    return control, loaded


def failure_rate(control, loaded, corrupted):
    """Judge resampled steps of 500 records, 2% of them from ``corrupted``, against 550 controls."""
    draw, failures = random.Random(0).choices, 0
    for _ in range(TRIALS):
        scores = draw(corrupted, k=RECORDS // 50) if corrupted else []
        scores += filter(
            None, draw(loaded.scores + [None] * loaded.unchanged, k=RECORDS - len(scores))
        )
        step = structs.replace(loaded, scores=scores, unchanged=RECORDS - len(scores))
        controls = Control.of(
            [
                structs.replace(s, id=f"c{n}")
                for n, s in enumerate(draw(control.scores, k=CONTROLS))
            ],
            "",
            None,
        )
        failures += JUDGE([*corrupt_records(step, controls), drift(step, controls)]).failed
    return failures / TRIALS


def corrupt(project):
    """Strike 60 answers with each fault. One that it leaves as it was is not corrupt."""
    control, loaded = healthy(project, "transformers", "bfloat16")
    model, harmed = damage.load(), {name: [] for name in damage.FAULTS}
    for seed in range(6):
        questions = random.Random(seed).sample(QUESTIONS, 10)
        chats = [[{"role": "user", "content": each}] for each in questions]
        clean = damage.answers(*model, chats, TOKENS)
        for name, fault in damage.FAULTS.items():
            struck = damage.answers(*model, chats, TOKENS, fault, seed)
            harmed[name] += [each for each in struck if each not in clean]
    file = project.write("answers.json", json.dumps([*itertools.chain(*harmed.values())]))
    project.write("test_scoring.py", SCORING)
    project.pytest().expect(0)
    margins = iter(json.loads(file.read_text()))
    scored = {name: [Scored.of("", next(margins)) for _ in each] for name, each in harmed.items()}
    scored["any of these"] = [*itertools.chain(*scored.values())]
    rows = [["fault", "answers", "with a token over 3 nats", "trials caught"]]
    for name, each in scored.items():
        over = sum(one.worst > 3 for one in each) / len(each)
        rows.append([name, len(each), f"{over:.0%}", f"{failure_rate(control, loaded, each):.1%}"])
    show(*rows)


VERSIONS = {
    "float32": {},
    "8-bit weights": {"bits": 8},
    "7-bit weights": {"bits": 7},
    "6-bit weights": {"bits": 6},
    "4-bit weights": {"bits": 4},
    "half of RoPE's base": {"rope_factor": 0.5},
    "a tenth of RoPE's base": {"rope_factor": 0.1},
    "a template without a newline after each turn": {
        "template": ("'<|im_end|>' + '\n'", "'<|im_end|>'")
    },
}


def versions(project):
    """Compare each version with the first: on open questions, and on 100 with gold answers."""
    loose = dict.fromkeys(["max_latency_rise", "max_memory_rise", "max_cold_start_rise"], 100)
    loose |= {"max_throughput_drop": 1}
    tasks = {
        "open": (40, open_questions(project, **loose) | {"max_tokens": 64}),
        "gold": (100, {"max_tokens": TOKENS, "gates": loose}),
    }
    for name, (records, task) in tasks.items():
        first = ON_TRANSFORMERS | task | {"stage": stages((records, 20)), "baseline": ""}
        project.gate(out=name, **first).expect(0)
    for change, how in VERSIONS.items():
        damage.save_version(folder := project.path / "model", **how)
        print(change)
        for name, (records, task) in tasks.items():
            later = {"model": folder, "baseline": name, "stage": stages((records, 20))}
            later |= {} if how else {"engine_args": {"dtype": change}}
            run = project.gate(**ON_TRANSFORMERS | task | later)
            for gate in ["fidelity", "baseline"] if name == "gold" else ["fidelity"]:
                found = run.gate(gate, 1)
                print(f"  {name}, {gate}: {found['verdict']}. {found['message'][:330]}", flush=True)
        shutil.rmtree(folder)


def sampled_versions(project):
    """The same on real vLLM, for answers at temperature 0.7."""
    loose = dict.fromkeys(["max_latency_rise", "max_memory_rise", "max_cold_start_rise"], 100)
    settings = vllm_settings() | open_questions(project, max_throughput_drop=1, **loose)
    settings |= {"sampling": {"temperature": 0.7}, "max_tokens": 64, "stage": stages((32, 32))}
    project.gate(out="first", baseline="", **settings).expect(0)
    chosen = {name: how for name, how in VERSIONS.items() if name.startswith(("6", "4", "a temp"))}
    for change, how in ({"unchanged": {}} | chosen).items():
        damage.save_version(folder := project.path / "model", **how)
        found = project.gate(baseline="first", **settings | {"model": folder}).gate("fidelity")
        print(f"{change}: {found['verdict']}. {found['message'][:230]}", flush=True)
        shutil.rmtree(folder)


COST = """
import statistics, time
from pytest_batchgpu.routes.logprobs import asking_for_logprobs

def test_it(warm_engine):
    def seconds(ask):
        chats = [[{"role": "user", "content": f"Tell story {n}."}] for n in range(64)]
        bodies = [ask({"messages": chat, "return_token_ids": True}) for chat in chats]
        began = time.monotonic()
        warm_engine.generate(bodies, temperature=0.7, max_tokens=24, ignore_eos=True)
        return time.monotonic() - began

    seconds(dict)
    ratios = [seconds(asking_for_logprobs) / seconds(dict) for _ in range(3)]
    print("With log probabilities, over without:", statistics.median(ratios), ratios)
"""


def cost(project):
    project.configure(**vllm_settings("vllm-serve"))
    project.write("test_cost.py", COST)
    print(project.pytest("-s").output)


with scratch_project() as scratch:
    {f.__name__: f for f in (healthy, corrupt, versions, sampled_versions, cost)}[sys.argv[1]](
        scratch, *sys.argv[2:]
    )
