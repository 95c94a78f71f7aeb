"""batchgpu init"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from pytest_batchgpu import units
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.run import Run, StageEvidence
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.settings.schema import DEFAULT_STAGES
from pytest_batchgpu.stats import percentile, wilson
from pytest_batchgpu.text import inert

_NO_ENGINE = """\
# With none of these set, the run picks vLLM and a model that fits the GPU.
# model = "Qwen/Qwen2.5-7B-Instruct"
# engine = "vllm"                        # or vllm-serve, transformers
# url = "http://127.0.0.1:8000/v1"       # or a server that is already running
# dataset = "gsm8k"                      # or your own file"""
_NO_LIMITS = """\
# Give `batchgpu init` a saved run, and it proposes these from what was measured.
# min_accuracy = 0.85
# max_p99 = "90s\""""
_JOB = """\
# Your own job, for the resume gate. Without one, the gate tests `batchgpu run`.
# [job]
# command = "python nightly.py --in {input} --out {output} --base-url {url}\""""


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    run = read_run(arguments.folder) if arguments.folder else None
    if run and (why := baseline_of(run).unusable):
        raise InputError(f"Cannot take limits from {arguments.folder}: it {why}. Use a whole run.")
    # What holds a hidden secret cannot be copied, and where a run went is no setting to keep.
    settings = msgspec.to_builtins(run.settings) if run else {}
    settings = {
        k: v for k, v in settings.items() if k not in ("out", "baseline") and "***" not in str(v)
    }
    stages = settings.pop("stage", msgspec.to_builtins(DEFAULT_STAGES))
    gates = settings.pop("gates", {})
    proposed = dict(_proposals(run)) if run else {}
    limits = [*_lines({k: v for k, v in gates.items() if k not in proposed}), *proposed.values()]
    blocks = [
        f"# Run with: pytest --gpu-stage={min(3, len(stages))} --gpu-config={output.name}",
        "\n".join(_lines(settings)) or _NO_ENGINE,
        *("\n".join(["[[stage]]", *_lines(stage)]) for stage in stages),
        "\n".join(["[gates]", *(limits or [_NO_LIMITS])]),
        *([] if "job" in settings else [_JOB]),
    ]
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write("\n\n".join(blocks) + "\n")
    except FileExistsError:
        raise InputError(f"{output} exists, and is left as it is. Pass another --output.") from None
    print(inert(f"Wrote {output}. {blocks[0][2:].replace(output.name, str(output))}"))
    return 0


def _proposals(run: Run) -> Iterator[tuple[str, str]]:
    """Limits that this run passes with room for noise, and that a real regression would not."""
    ramp = StageEvidence(run, run.through).ramp_so_far
    mains = [step for step in ramp if step.name == "main" and step.answered]
    if not mains:
        raise InputError(
            "The run answered no request, so it suggests no limits. Use one that passed."
        )
    largest = max(mains, key=lambda step: (len(step.ids), step.batch_size))
    widest = max(step.batch_size for step in mains)
    correct = sum(outcome.good for outcome in largest.outcomes)
    total = len(largest.ids)

    def line(key: str, value: object, why: str) -> tuple[str, str]:
        return key, f"{key} = {json.dumps(value)}  # {why}"

    if run.has_gold:
        floor = math.floor(100 * wilson(correct, total, 0.99)[0]) / 100
        yield line(
            "min_accuracy",
            floor,
            f"measured {units.share(correct / total)}; the low end of its 99% interval",
        )
    p99 = max(percentile([o.wait_s for o in step.answered], 99) for step in ramp if step.answered)
    yield line(
        "max_p99", f"{math.ceil(2 * p99)}s", f"twice the worst measured, {units.duration(p99)}"
    )
    rate = min(
        sum(o.good for o in s.outcomes) / s.elapsed_s for s in mains if s.batch_size == widest
    )
    if rate:
        yield line(
            "min_correct_per_s", float(f"{rate / 2:.2g}"), f"half the measured {units.number(rate)}"
        )
    usages = [step.usage for stage in run.stages for step in stage.steps]
    for key, room, peaks in [
        ("max_vram", 1.05, [usage.peak_vram_bytes or 0 for usage in usages]),
        ("max_ram", 1.25, [usage.peak_ram_bytes or 0 for usage in usages]),
    ]:
        if peak := max(peaks):
            yield line(
                key,
                f"{math.ceil(room * peak / 2**20)}MiB",
                f"{room - 1:.0%} over the measured {units.size(peak)}",
            )


def _lines(table: dict[str, Any]) -> Iterator[str]:
    return (f"{key} = {_toml(value)}" for key, value in table.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + " }"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
