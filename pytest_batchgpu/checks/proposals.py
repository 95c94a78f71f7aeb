"""Limits that a run passes with room for noise, and that a real regression would not."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.checks.shares import interval, is_judged_exactly
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import asked_stages
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stats import percentile


class ProposedLimit(NamedTuple):
    setting: str
    limit: float | str
    why: str


def propose_limits(run: Run) -> Iterator[ProposedLimit]:
    steps = [step for stage in run.stages for step in stage.steps if step.answered]
    mains = [step for step in steps if step.kind is MAIN]
    if not mains:
        raise InputError(
            "The run answered no request, so it suggests no limits. Use one that passed."
        )
    if run.has_gold:
        exact = [
            step
            for stage in asked_stages(run)
            for step in stage.saved.steps
            if step.scored > 0 and step.answered and is_judged_exactly(stage, step)
        ]
        yield min(map(_accuracy, [*exact, mains[-1]]), key=lambda proposal: proposal.limit)
    yield from _latency("max_p99", [step for step in steps if not step.kind.long_prompts])
    yield from _latency("max_long_p99", [step for step in steps if step.kind.long_prompts])
    widest = max(step.batch_size for step in mains)
    sustained = [step for step in steps if step.kind.sustained and step.batch_size == widest]
    if rate := min(step.good / step.elapsed_s for step in sustained):
        why = f"half the measured {units.number(rate)}, at batch {widest}"
        yield ProposedLimit("min_correct_per_s", float(f"{rate / 2:.2g}"), why)
        goes_further = any(stage.batch_size > widest for stage in run.plan)
        if goes_further or run.settings.limits.throughput_batch_size:
            yield ProposedLimit(
                "throughput_batch_size", widest, "where min_correct_per_s was measured"
            )
    if run.cache_tokens:
        why = f"60% of the measured {run.cache_tokens:,}; a cold compile can take a third"
        yield ProposedLimit("min_cache_tokens", math.ceil(0.6 * run.cache_tokens), why)
    # An engine with a KV cache takes all the memory that it may, so a limit on VRAM cannot fire.
    if not any(step.load and step.load.peak_kv_cache is not None for step in steps):
        yield from _memory("max_vram", 0.05, [step.usage.peak_vram_bytes for step in steps])
    yield from _memory("max_ram", 0.25, [step.usage.peak_ram_bytes for step in steps])


def _accuracy(step: Step) -> ProposedLimit:
    low, _ = interval(step, step.correct, step.scored, 0.99)
    why = f"measured {units.share(step.correct / step.scored)}; the low end of its 99% interval"
    return ProposedLimit("min_accuracy", math.floor(100 * low) / 100, why)


def _latency(setting: str, steps: list[Step]) -> Iterator[ProposedLimit]:
    if steps:
        p99 = max(percentile([outcome.wait_s for outcome in step.answered], 99) for step in steps)
        why = f"twice the worst measured, {units.duration(p99)}"
        yield ProposedLimit(setting, f"{math.ceil(2 * p99)}s", why)


def _memory(setting: str, room: float, peaks: list[int | None]) -> Iterator[ProposedLimit]:
    if peak := max(filter(None, peaks), default=0):
        why = f"{room:.0%} over the measured {units.size(peak)}"
        yield ProposedLimit(setting, f"{math.ceil((1 + room) * peak / 2**20)}MiB", why)
