"""``batchgpu tune`` on the simulated L4: ``tuning documents|faults|copies|default``.

Those need the variables of ``tox -e sim``. ``tuning models ENGINE`` runs real models on the CPU.
"""

import json
import os
import random
import shlex
import sys
import time

from tests.benchmarks.common import scratch_project, vllm_python, vllm_settings
from tests.support import DATA, MODEL, read_jsonl, stages


def tune(project, **settings):
    project.configure(**settings)
    finished = project.batchgpu("tune", "--config=pyproject.toml", "--out=tuned", out="tuned")
    print(finished.expect(0).output)
    print(f"Engine loads: {len(list(finished.folder.glob('*/engine-*.log')))}", flush=True)
    return json.loads((finished.folder / "tune.json").read_text())


def on_the_l4(project):
    project.launcher = shlex.split(os.environ["BATCHGPU_TEST_SIM_GPU"])
    return {"model": "Qwen/Qwen2.5-7B-Instruct", "engine_python": vllm_python()}


def questions():
    return [row["question"] for row in read_jsonl(DATA / "gsm8k" / "test.jsonl")]


def without_gold(project):
    return project.write("questions.jsonl", [{"text": each} for each in questions()])


def documents(project):
    """The gain that it predicts, against real jobs on other documents of the same kind."""
    rng, texts = random.Random(0), questions()

    def rows(count):
        return [{"text": " ".join(rng.choices(texts, k=rng.randint(18, 34)))} for _ in range(count)]

    dataset, plan = project.write("sample.jsonl", rows(1000)), stages((24, 12), (200, 160))
    result = tune(project, dataset=dataset, stage=plan, **on_the_l4(project))
    project.write("in.jsonl", rows(1500))
    seconds = []
    for number, config in enumerate(["pyproject.toml", "tuned/best.toml"]):
        files = ["--input=in.jsonl", f"--output={number}.parquet"]
        project.batchgpu("run", f"--config={config}", *files).expect(0)
        status = json.loads(project.batchgpu("status", f"{number}.parquet", "--json").output)
        seconds.append(status["worked_s"])
    print(f"Predicted gain {result['gain']:.3f}, and real {seconds[0] / seconds[1]:.3f}: {seconds}")


def faults(project):
    knobs = {
        "wrong-under-load": {"speed": 2, "wrong_tokens": 0.01, "above": 64},
        "always-wrong": {"speed": 2, "wrong_tokens": 0.01},
        "faster": {"speed": 1.5},
    }
    candidates = [{"name": n, "engine_args": {"additional_config": k}} for n, k in knobs.items()]
    settings = {"stage": stages((40, 10), (128, 128)), "candidate": candidates}
    tune(project, dataset=without_gold(project), **settings, **on_the_l4(project))


def copies(project):
    settings = {"stage": stages((64, 64)), "candidate": [{"name": f"copy-{n}"} for n in range(5)]}
    tune(project, dataset=without_gold(project), **settings, **on_the_l4(project))


def default(project):
    """How long a search takes on the default plan."""
    knobs = {
        "wrong-under-load": {"speed": 1.5, "wrong_tokens": 0.01, "above": 64},
        "copy": {},
        "faster": {"speed": 1.3},
    }
    candidates = [{"name": n, "engine_args": {"additional_config": k}} for n, k in knobs.items()]
    settings = {"dataset": DATA / "gsm8k" / "test.jsonl", "stage": None, "candidate": candidates}
    began = time.monotonic()
    tune(project, **settings, **on_the_l4(project))
    print(f"It took {time.monotonic() - began:.0f} s.")


def models(project, engine):
    settings = {"engine": engine} if engine == "transformers" else vllm_settings(engine)
    settings |= {"model": MODEL.replace("135M", "360M"), "max_tokens": 32}
    small = {"name": "135M", "model": MODEL, "batch_size": 32}
    tune(project, stage=stages((64, 32)), candidate=[small], **settings)


with scratch_project() as scratch:
    trials = {each.__name__: each for each in (documents, faults, copies, default, models)}
    trials[sys.argv[1]](scratch, *sys.argv[2:])
