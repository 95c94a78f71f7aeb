"""Figures that come from when a step's records started and ended."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.plan.steps import MAIN, ONE_REPLICA


def drain_s(step: Step) -> float:
    """Return the time from the last record's start, after which the batch shrinks, to the end."""
    return max(o.ended_s for o in step.outcomes) - max(o.started_s for o in step.outcomes)


def last_share_s(step: Step, share: float) -> float:
    """How long the last ``share`` of the records took after all the others had ended."""
    ends = [step.started_s, *sorted(outcome.ended_s for outcome in step.outcomes)]
    return ends[-1] - ends[-1 - math.ceil(share * len(step.outcomes))]


def mean_in_flight(step: Step) -> float | None:
    """The effective batch size: records in flight, averaged over the time when there were any."""
    spans = sorted((outcome.started_s, outcome.ended_s) for outcome in step.outcomes)
    busy = 0.0
    until = -math.inf
    for start, end in spans:
        busy += max(0.0, end - max(start, until))
        until = max(until, end)
    return sum(end - start for start, end in spans) / busy if busy else None


def seconds_per_record(spans: Sequence[tuple[float, float]], latency_s: float) -> float | None:
    """Divide a mean latency by the mean number of records in flight (Little's law).

    ``spans`` are the records' starts and ends. The drain, after the last start, is left out.
    """
    first = min(start for start, _ in spans)
    last = max(start for start, _ in spans)
    busy_s = sum(min(last, end) - start for start, end in spans)
    return latency_s * (last - first) / busy_s if busy_s > 0 else None


def peak_tokens_per_s(step: Step) -> float | None:
    """Return the tokens of the best second. A record's are spread evenly over its decoding."""
    seconds: Counter[int] = Counter()
    for outcome in step.answered:
        if outcome.output_tokens is None:
            return None
        start = outcome.started_s + (outcome.ttft_s or 0) - step.started_s
        end = max(outcome.ended_s - step.started_s, start + 1e-6)
        edges = [start, *range(math.floor(start) + 1, math.ceil(end)), end]
        for low, high in itertools.pairwise(edges):
            seconds[math.floor(low)] += round(outcome.output_tokens * (high - low) / (end - start))
    return max(seconds.values(), default=None)


def drift(step: Step) -> float | None:
    """How much slower the last third of a full engine's time was than the first, as a share."""
    outcomes = sorted(step.answered, key=lambda outcome: outcome.started_s)
    steady = outcomes[step.batch_size : len(outcomes) - step.batch_size]  # No fill, and no drain.
    third = len(steady) // 3
    if third < 5:
        return None
    early, late = (
        sum(o.output_length for o in part) / sum(o.wait_s for o in part)
        for part in (steady[:third], steady[-third:])
    )
    return 1 - late / early


def scaling_efficiency(steps: Sequence[Step]) -> float | None:
    """One replica's pace alone, over the pool's with as many records in each of its replicas.

    By Little's law that is the ratio of their mean latencies, on the same records.
    """
    by_kind = {
        step.kind: {o.id: o.wait_s for o in step.answered} for step in steps if step.finished
    }
    alone = by_kind.get(ONE_REPLICA, {})
    together = by_kind.get(MAIN, {})
    shared = alone.keys() & together.keys()
    return (
        sum(alone[id_] for id_ in shared) / sum(together[id_] for id_ in shared) if shared else None
    )
