"""A summary of the engine's own figures during a step."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from pytest_batchgpu.evidence.samples import Gauges

FULL_CACHE = 0.9


class GaugeReading(NamedTuple):
    gauges: Gauges
    in_flight: int
    """How many requests the harness was waiting for."""


class WhileFed(Struct, kw_only=True):
    """The readings at which the engine had a whole batch to work on, or a queue.

    They leave out the drain at the end of a step, when there is nothing left to give it.
    """

    readings: int
    running: int
    """The median."""
    kv_cache: float | None
    """The median."""
    cache_full_share: float | None
    """Of the readings with a queue, those at which the cache had no room for one more record."""
    at_peak_share: float
    """Of the readings with a queue, those at which as many records ran as ever did."""


class EngineLoad(Struct, kw_only=True):
    readings: int
    queued_readings: int
    peak_running: int
    peak_waiting: int
    peak_kv_cache: float | None = None
    preemptions: int | None = None
    fed: WhileFed | None = None
    """None if no reading fell in that time. Older runs did not save it."""


def summarise_load(readings: Sequence[GaugeReading], batch_size: int) -> EngineLoad | None:
    """Summarise a step's readings. The first is from before the step, for its counters."""
    if len(readings) < 2:
        return None
    before, *during = (reading.gauges for reading in readings)
    fed = [gauges for gauges, sent in readings[1:] if sent >= batch_size or gauges.waiting]
    peak = max(each.running for each in during)
    last = during[-1].preemptions
    return EngineLoad(
        readings=len(during),
        queued_readings=sum(each.waiting > 0 for each in during),
        peak_running=peak,
        peak_waiting=max(each.waiting for each in during),
        peak_kv_cache=max(_cache_use(during), default=None),
        preemptions=None if last is None else last - (before.preemptions or 0),
        fed=_while_fed(fed, peak) if fed else None,
    )


def _while_fed(fed: list[Gauges], peak: int) -> WhileFed:
    queued = [each for each in fed if each.waiting]
    used = _cache_use(fed)
    full = sum(map(_cache_is_full, queued))
    # A record that has just finished is missing from the count until the engine's next step.
    at_peak = sum(each.running >= peak - max(1, peak // 20) for each in queued)
    return WhileFed(
        readings=len(fed),
        running=statistics.median_high(each.running for each in fed),
        kv_cache=statistics.median(used) if used else None,
        cache_full_share=full / max(1, len(queued)) if used else None,
        at_peak_share=at_peak / max(1, len(queued)),
    )


def _cache_use(readings: Sequence[Gauges]) -> list[float]:
    return [each.kv_cache for each in readings if each.kv_cache is not None]


def _cache_is_full(gauges: Gauges) -> bool:
    used = gauges.kv_cache or 0.0
    return used + used / max(1, gauges.running) >= FULL_CACHE
