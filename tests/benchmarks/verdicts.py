"""How often made-up runs pass, through the real gates: healthy, harmed, bounds or texts [RUNS]."""

import itertools
import random
import statistics
import sys

from tests.benchmarks.common import show
from tests.checks.simulation import Labels, Simulation, Texts, with_gold
from tests.support import DATA, read_jsonl

HEADER = ["not PASS", "gathered in", "extra time", "median bound"]


def summary(results):
    passed = [each.bounds for each in results if each.passed]
    bounds = [bound for each in passed if (bound := each.accuracy_drop or each.bad_records)]
    return [
        f"{statistics.fmean(not each.passed for each in results):.1%}",
        f"{statistics.fmean(each.gathered > 0 for each in results):.0%}",
        f"{statistics.fmean(each.gathered for each in results):.0%}",
        f"{statistics.median(bounds):.1%}" if bounds else "",
    ]


def healthy(runs=1000):
    plans = [(1319, 3), (1319, 2), (1319, 1), (90, 3)]
    rows = [["records", "stage", "baseline", "flips", *HEADER]]
    for (records, stage), baseline in itertools.product(plans, [False, True]):
        for flips in (0.04, 0.1, 0.2):
            plan = {"records": records, "through": stage, "baseline": baseline}
            results = [with_gold(seed, flips, **plan) for seed in range(runs)]
            rows.append([records, stage, baseline, flips, *summary(results)])
    show(*rows)


def harmed(runs=1000):
    rows = [["drop", "flips", "since", *HEADER]]
    for (drop, flips), baseline in itertools.product([(0.03, 0.04), (0.06, 0.2)], [False, True]):
        results = [with_gold(seed, flips, drop, baseline=baseline) for seed in range(runs)]
        rows.append([drop, flips, "a baseline" if baseline else "batch 50", *summary(results)])
    show(*rows)


def bounds(runs=1000):
    rows = [["records", "flips", "drop", "PASS with a wrong bound"]]
    drops = (0.01, 0.02, 0.03, 0.05, 0.08)
    for records, flips, drop in itertools.product((1319, 90), (0, 0.04, 0.2), drops):
        results = [with_gold(seed, flips, drop, records=records) for seed in range(runs)]
        wrong = statistics.fmean(r.passed and r.bounds.accuracy_drop < drop for r in results)
        rows.append([records, flips, drop, f"{wrong:.1%}"])
    show(*rows)


def texts(runs=200):
    prompts = [row["question"] for row in read_jsonl(DATA / "gsm8k" / "test.jsonl")]
    files = sorted((DATA / "outputs").glob("llama-3.1-405b-*"))
    wordings = [
        [r["output"] for r in sorted(read_jsonl(f), key=lambda r: r["index"])] for f in files
    ]
    rows = [["answers", "bad at batch 256", *HEADER, "wrong bound"]]

    def add(name, share, model, **plan):
        results = [Simulation(model(random.Random(n)), **plan).result() for n in range(runs)]
        wrong = statistics.fmean(r.passed and (r.bounds.bad_records or 1) < share for r in results)
        rows.append([name, share, *summary(results), f"{wrong:.1%}"])

    for fault, share in [("reworded", 0), ("swapped", 0.01), ("swapped", 0.02), ("looping", 0.02)]:
        add(fault, share, lambda rng, how=(fault, share): Texts(rng, prompts, wordings, *how))
    for flips, temperature, share in [(0.06, 0, 0), (0.1, 0, 0), (0.2, 1, 0), (0.04, 0, 0.2)]:
        name = f"labels, {flips:.0%} flip, temperature {temperature}"
        add(name, share, lambda rng, how=(flips, share): Labels(rng, *how), temperature=temperature)
    show(*rows)


{f.__name__: f for f in (healthy, harmed, bounds, texts)}[sys.argv[1]](*map(int, sys.argv[2:]))
