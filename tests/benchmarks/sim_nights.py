"""``batchgpu run`` on the simulated L4. It needs the variables of ``tox -e sim``.

``sim_nights prefixes`` races ``vllm run-batch``. ``sim_nights tokens`` begins a verified night on
an engine that writes one wrong token in 3,000, and finishes it on a healthy one.
"""

import itertools
import os
import random
import shlex
import sys

from tests.benchmarks.common import batch_line, scratch_project, show, timed_job, vllm_python
from tests.support import DATA, read_jsonl, stages

MODEL = "Qwen/Qwen2.5-7B-Instruct"
WORDS = "the order my was late and card charged twice please help with a refund for this item"
RECORDS = 4000
CUT = ["--set=gates.max_truncated=1"]


def questions_on(documents, each):
    chance = random.Random(0)
    texts = [" ".join(chance.choices(WORDS.split(), k=2000)) for _ in range(documents)]
    prompts = [f"{text}\n\nQuestion {n}: what happened?" for text in texts for n in range(each)]
    chance.shuffle(prompts)
    for number, prompt in enumerate(prompts):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8}
        yield batch_line(str(number), body | {"temperature": 0}, MODEL)


def prefixes(project):
    theirs = [vllm_python(), "-m", "vllm.entrypoints.cli.main", "run-batch", f"--model={MODEL}"]
    ours = [sys.executable, "-m", "pytest_batchgpu", "run", f"--set=engine_python={vllm_python()}"]
    table = [["documents", "questions on each", "run-batch s", "ours s", "ratio of speeds"]]
    for documents, each in [(200, 10), (400, 1)]:
        project.write("in.jsonl", list(questions_on(documents, each)))
        _, their_s = timed_job(project, [*theirs, "-i", "in.jsonl", "-o", "out"], "log", CUT)
        files = ["--input=in.jsonl", "--output=out", *CUT]
        _, our_s = timed_job(project, [*ours, *files], "out.engine.log", CUT)
        table.append([documents, each, f"{their_s:.1f}", f"{our_s:.1f}", f"{their_s / our_s:.2f}"])
    show(*table)


def tokens(project):
    questions = DATA / "gsm8k" / "test.jsonl"
    engine = {"model": MODEL, "engine_python": vllm_python()}
    project.gate(dataset=questions, stage=stages((200, 50), (500, 256)), **engine).expect(0)
    asked = itertools.islice(itertools.cycle(read_jsonl(questions)), RECORDS)
    rows = [{"id": n, "question": f"Row {n}\n\n{row['question']}"} for n, row in enumerate(asked)]
    project.write("in.jsonl", rows)
    job = ["run", "--rehearsal=run", "--input=in.jsonl", "--output=out.jsonl"]
    fault = f"--set=engine_args.additional_config={{wrong_tokens={1 / 3000},above=0}}"
    for options in ([fault], []):
        print(project.batchgpu(*job, *options), flush=True)
    saved = [row["output"] for file in DATA.glob("outputs/*405b*") for row in read_jsonl(file)]
    for name in ("out.jsonl.suspect", "out.jsonl"):
        texts = [text_in(row) for row in read_jsonl(project.path / name)]
        bad = sum(not any(each.startswith(text) for each in saved) for text in texts)
        print(f"{name}: {bad} of {len(texts):,} answers are not the simulated model's own.")


def text_in(row):
    return row.get("output") or row["response"]["body"]["choices"][0]["message"]["content"]


with scratch_project() as scratch:
    scratch.launcher = shlex.split(os.environ["BATCHGPU_TEST_SIM_GPU"])
    {"prefixes": prefixes, "tokens": tokens}[sys.argv[1]](scratch)
