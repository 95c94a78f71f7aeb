"""The engine stays inside the machine's limits. A limit without a reading fails."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.verdicts import Show, all_of, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import ALWAYS
from pytest_batchgpu.plan.steps import REPEAT, SOAK

_NO_GPU = "No GPU of this machine serves the engine, or NVML has no such reading for it."
_NO_PROCESS = "It is measured only for an engine that the run starts."
_NO_GAUGES = "The engine does not publish it."


class _Figure(NamedTuple):
    what: str
    read: Callable[[Step], float | None]
    show: Show
    unavailable: str


_CEILINGS = {
    "max_vram": _Figure("Peak VRAM", lambda s: s.usage.peak_vram_bytes, units.size, _NO_GPU),
    "max_ram": _Figure("Peak RAM", lambda s: s.usage.peak_ram_bytes, units.size, _NO_PROCESS),
    "max_temp_storage": _Figure(
        "Peak temporary storage", lambda s: s.usage.peak_temp_bytes, units.size, _NO_PROCESS
    ),
    "max_kv_cache": _Figure(
        "Peak KV-cache use",
        lambda s: s.load.peak_kv_cache if s.load else None,
        units.share,
        _NO_GAUGES,
    ),
    "max_preemptions": _Figure(
        "The count of preemptions",
        lambda s: s.load.preemptions if s.load else None,
        units.number,
        _NO_GAUGES,
    ),
    "max_throttled": _Figure(
        "Time throttled", lambda s: s.usage.throttled_share, units.share, _NO_GPU
    ),
}
_LIMITS = {
    **dict.fromkeys([*_CEILINGS, "min_cache_tokens", "min_computing"], ALWAYS),
    "max_memory_growth": REPEAT.when,
    "max_drift": SOAK.when,
}


def _has_a_limit(stage: StageEvidence) -> bool:
    return any(
        getattr(stage.limits, name) is not None and condition.holds(stage.ahead)
        for name, condition in _LIMITS.items()
    )


@gate(applies=_has_a_limit, limits=_LIMITS, rank=110)
def resources(stage: StageEvidence) -> Verdict:
    """Each limit on memory, storage, cache, throttling and drift holds, and has a reading."""
    return all_of(_limits(stage))


def _limits(stage: StageEvidence) -> Iterator[Verdict]:
    limits = stage.limits
    main = stage.main
    steps = stage.steps
    samples = sum(step.usage.samples for step in steps)
    for setting, figure in _CEILINGS.items():
        if (limit := getattr(limits, setting)) is not None:
            known = [value for step in steps if (value := figure.read(step)) is not None]
            worst = max(known) if len(known) == len(steps) else None
            yield within(
                figure.what,
                worst,
                setting,
                limit,
                figure.show,
                samples,
                unavailable=figure.unavailable,
            )
    if limits.min_cache_tokens is not None:
        yield within(
            "The KV cache's size in tokens",
            stage.run.cache_tokens,
            "min_cache_tokens",
            limits.min_cache_tokens,
            units.number,
            1,
            unavailable=_NO_GAUGES,
        )
    if limits.min_computing is not None:
        yield _computing(stage, limits.min_computing, samples)
    if limits.max_memory_growth is not None and REPEAT.when.holds(stage.ahead):
        first = main.usage
        second = stage.step(REPEAT.name).usage
        ends = [
            (first.end_ram_bytes, second.end_ram_bytes),
            (first.end_vram_bytes, second.end_vram_bytes),
        ]
        growths = [after - before for before, after in ends if before and after]
        yield within(
            "Memory growth between two equal steps",
            max(growths, default=None),
            "max_memory_growth",
            limits.max_memory_growth,
            units.size,
            2,
            unavailable=_NO_PROCESS,
        )
    if limits.max_drift is not None and SOAK.when.holds(stage.ahead):
        soak = stage.step(SOAK.name)
        yield within(
            "The slowdown during the soak",
            timeline.drift(soak),
            "max_drift",
            limits.max_drift,
            units.share,
            len(soak.outcomes),
            unavailable="Too few records finished: make the soak longer.",
        )


def _computing(stage: StageEvidence, floor: float, samples: int) -> Verdict:
    """Judge the time computing. Of GPUs that may be a neighbour's, each has to reach the floor."""
    inferred = stage.run.gpus_inferred
    usages = [step.usage for step in stage.steps if step.kind.sustained]
    shares = [each.least_computing_share if inferred else each.computing_share for each in usages]
    share = None if None in shares else min(share or 0 for share in shares)
    verdict = within(
        "Time computing", share, "min_computing", floor, units.share, samples, unavailable=_NO_GPU
    )
    if verdict.failed and inferred and len(stage.main.usage.utilization_by_gpu) > 1:
        verdict.message += (
            " That is the least busy of the GPUs that have memory in use. If some are not the"
            " engine's, name those that are in CUDA_VISIBLE_DEVICES."
        )
    return verdict
