"""Works out how many records the engine held at once in a step, and what kept it from more."""

import itertools
from typing import Literal, NamedTuple

from pytest_batchgpu.evidence.load import FULL_CACHE, EngineLoad
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.stats import percentile

LimitedBy = Literal["kv_cache", "prefill", "max_num_seqs", "harness", "unknown"]
REMEDIABLE = ("kv_cache", "prefill", "max_num_seqs")
"""The limits that an engine setting can move."""
NEARLY_FULL = 0.9
"""Some records are always between a finish and their replacement when the engine is asked."""
_ENOUGH_READINGS = 10
"""A step with fewer is mostly its first moments, when the requests are still on their way."""


class Capacity(NamedTuple):
    held: int | None
    """The median of the records running while the engine was fed. None if that was not seen."""
    limited_by: LimitedBy | None = None
    """None if nothing kept the engine under the batch size, or if nothing was seen."""
    cap: int | None = None
    """The most that it would run at once, if it queued and never showed that it can run more."""


def capacity_in(step: Step) -> Capacity:
    size = step.batch_size
    load = step.load
    if not _promises_its_size(step):
        return Capacity(load.fed.running if load and load.fed else None)
    if step.peak_in_flight < size:
        return Capacity(step.peak_in_flight, "harness")
    if load is None:
        return Capacity(None)
    return _when_queuing(step, load) if has_queued(load) else _without_a_queue(step, load)


def needs_a_probe(step: Step) -> bool:
    """Whether the engine queued short of the batch size, in a way that a cap could explain."""
    load = step.load
    if not (load and _promises_its_size(step) and has_queued(load)):
        return False
    return load.peak_running < step.batch_size and (_is_flat(load) or not _cache_was_full(load))


def cap_in(probe: EngineLoad | None, size: int) -> int | None:
    """Return the cap that a probe of ``size`` tiny prompts ran into, if any."""
    return probe.peak_running if probe and _shows_a_cap(probe, size) else None


def emptiest_step(stage: StageEvidence) -> Step:
    """Return the step that decides the batch size which a stage may claim.

    Of the sustained steps that were limited, it is the one that held least; or else the main one.
    """
    limited = [step for step in stage.steps if step.kind.sustained and capacity_in(step).limited_by]
    return min(limited, key=lambda step: capacity_in(step).held or 0, default=stage.main)


def shown_at_once(step: Step) -> int:
    """Return the most records that the replies' own times show to have run at once.

    A record ran at least from its first token to its last. It also took no less than the quickest
    one did, and any time before that may have been spent in a queue.
    """
    quickest = min((outcome.wait_s for outcome in step.answered), default=0)
    edges = []
    for outcome in step.answered:
        writing_s = 0 if outcome.ttft_s is None else outcome.wait_s - outcome.ttft_s
        edges += [(outcome.ended_s - max(writing_s, quickest), 1), (outcome.ended_s, -1)]
    most = max(itertools.accumulate(change for _, change in sorted(edges)), default=0)
    return max(1, min(most, step.peak_in_flight))


def harness_was_slow(step: Step) -> bool:
    median = percentile([outcome.wait_s for outcome in step.outcomes] or [0], 50)
    late = step.harness_lag_s > max(0.05, 0.1 * median)
    return late or (step.harness_cpu > 0.9 and step.elapsed_s > 1)


def _promises_its_size(step: Step) -> bool:
    return not step.arrival_rate and "batch_size" not in step.kind.opts_out


def has_queued(load: EngineLoad) -> bool:
    """One reading can catch a healthy engine still filling, so it takes two."""
    return load.queued_readings >= 2


def _without_a_queue(step: Step, load: EngineLoad) -> Capacity:
    enough = NEARLY_FULL * step.batch_size
    if load.fed is None or load.fed.readings < _ENOUGH_READINGS:
        return Capacity(load.peak_running if load.peak_running >= enough else None)
    if load.fed.running >= enough:
        return Capacity(load.fed.running)
    if harness_was_slow(step):
        return Capacity(load.fed.running, "harness")
    # Some servers refresh their figures so seldom that a step can pass between two updates.
    return Capacity(max(1, load.fed.running), "unknown") if load.peak_running else Capacity(None)


def _when_queuing(step: Step, load: EngineLoad) -> Capacity:
    size = step.batch_size
    peak = load.peak_running
    probe = step.probe_load
    if len(step.ids) <= size <= peak and not _cache_was_full(load):
        return Capacity(size)  # It was one batch, so its only queue was while the engine filled.
    # An answer of one token is finished before the engine ever counts its record as running.
    held = max(1, load.fed.running) if load.fed else peak
    nearly_full = held >= NEARLY_FULL * size
    cap = cap_in(probe, size)
    if _cache_was_full(load) and (cap is None or peak < cap):
        return Capacity(held, None if nearly_full else "kv_cache")
    if cap is not None:
        return Capacity(held, "max_num_seqs", cap)
    can_run_more = peak >= size or (probe is not None and probe.peak_running > peak)
    if not can_run_more and _shows_a_cap(load, size):
        return Capacity(held, "max_num_seqs", peak)
    if nearly_full:
        return Capacity(held)
    if not can_run_more and peak < NEARLY_FULL * size:
        return Capacity(held, "unknown", peak)
    has_room = load.fed is not None and load.fed.cache_full_share is not None
    return Capacity(held, "prefill" if has_room and _is_mostly_prompts(step) else "unknown")


def _cache_was_full(load: EngineLoad) -> bool:
    """A third of the queuing is enough: the engine also queues while it first fills its cache."""
    if load.fed is None:
        return (load.peak_kv_cache or 0) >= FULL_CACHE
    return (load.fed.cache_full_share or 0) >= 1 / 3


def _is_flat(load: EngineLoad) -> bool:
    """Whether the count of running records mostly stood at its peak while there was a queue."""
    return (load.fed.at_peak_share if load.fed else load.queued_readings / load.readings) > 0.5


def _shows_a_cap(load: EngineLoad, size: int) -> bool:
    under = has_queued(load) and load.peak_running < size
    return under and _is_flat(load) and not _cache_was_full(load)


def _is_mostly_prompts(step: Step) -> bool:
    return sum((o.prompt_tokens or 0) - (o.output_tokens or 0) for o in step.answered) > 0
