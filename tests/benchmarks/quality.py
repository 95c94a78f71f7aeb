"""The scorer's speed, and how often a bad spell fails a soak."""

import timeit

from pytest_batchgpu.workload.numbers import extract_number
from tests.benchmarks.common import show
from tests.checks.soaks import failures, noisy_soak
from tests.support import DATA, read_jsonl


def seconds(texts):
    return min(timeit.repeat(lambda: list(map(extract_number, texts)), number=1, repeat=3))


rows = [["outputs", "µs an answer"]]
for file in sorted((DATA / "outputs").glob("*.jsonl")):
    outputs = [row["output"] for row in read_jsonl(file)]
    rows.append([file.stem, f"{1e6 * seconds(outputs) / len(outputs):.0f}"])
show(*rows)

rows = [["a text of", "1 MB, ms", "1 MB / 100 kB"]]
for piece in [
    "1",
    "1,",
    "1,000",
    "-",
    " ",
    "####",
    "answer: ",
    "answer: 1 2\n",
    "\\boxed{",
    "\\frac{1",
    "<think>",
    "word ",
]:
    small, large = (seconds([piece * (size // len(piece))]) for size in (10**5, 10**6))
    rows.append([repr(piece), f"{1000 * large:.0f}", f"{large / small:.1f}"])
show(*rows)

rows = [["wrong answers in a row", "soaks", "failed"]]
for spell, soaks in [(0, 1000), (15, 200), (30, 200)]:
    wrong = range(1500, 1500 + spell)
    failed = sum(bool(failures(noisy_soak(seed, wrong))) for seed in range(soaks))
    rows.append([str(spell), str(soaks), f"{failed / soaks:.1%}"])
show(*rows)
