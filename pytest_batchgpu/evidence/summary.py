"""Reduces a run to its baseline."""

import math

from pytest_batchgpu.evidence.baseline import Baseline, BaselineStage, TrendPoint
from pytest_batchgpu.evidence.run import FORMAT, Run
from pytest_batchgpu.evidence.stage import StageEvidence, answered_stages
from pytest_batchgpu.stats import finite, percentile, percentile_floor

_TREND = 30


def baseline_of(run: Run, *, narrowed: bool = False) -> Baseline:
    """Summarise a run. One that was ``narrowed`` to only some gates is marked unusable."""
    finished = answered_stages(run)
    unusable = None
    if run.demo:
        unusable = "is the demo"
    elif narrowed:
        unusable = "is a partial run, which left out or skipped some of its gates"
    elif run.failure or any(stage.failure for stage in run.stages):
        unusable = "is a partial run that was cut short"
    elif any(len(stage.main.outcomes) != len(stage.main.ids) for stage in finished):
        unusable = "does not have each of its records once in records.jsonl"
    summaries = [summary_of(stage) for stage in finished]
    trend = list(run.baseline.trend[-_TREND:]) if run.baseline else []
    trend += [
        TrendPoint(
            date=f"{run.began:%Y-%m-%d}",
            accuracy=last.accuracy,
            records_per_s=last.records_per_s,
            p99_s=last.latency_s["p99"],
        )
        for last in summaries[-1:]
    ]
    return Baseline(
        format=FORMAT,
        name=run.name,
        fingerprint=run.fingerprint,
        limits=run.settings.limits,
        through=run.through,
        start_s=run.start_s,
        cache_tokens=run.cache_tokens,
        has_gold=run.has_gold,
        probe=run.probe.hash if run.probe else None,
        stages=summaries,
        trend=trend,
        unusable=unusable,
    )


def summary_of(stage: StageEvidence) -> BaselineStage:
    main = stage.main
    good = {outcome.id for outcome in main.outcomes if outcome.good}
    waits = [outcome.wait_s for outcome in main.outcomes] or [math.inf]
    return BaselineStage(
        stage=stage.number,
        records=len(main.ids),
        batch_size=main.batch_size,
        questions=stage.run.questions[len(main.ids)],
        good="".join("1" if id_ in good else "0" for id_ in main.ids),
        answered=len(main.answered),
        elapsed_s=main.elapsed_s,
        latency_s={f"p{p}": finite(percentile(waits, p)) for p in (95, 99)},
        least_latency_s={f"p{p}": finite(percentile_floor(waits, p)) for p in (95, 99)},
        peak_vram_bytes=main.usage.peak_vram_bytes,
        peak_ram_bytes=main.usage.peak_ram_bytes,
        peak_kv_cache=main.load.peak_kv_cache if main.load else None,
        preemptions=main.load.preemptions if main.load else None,
    )
