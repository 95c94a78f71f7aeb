"""Looks for a stretch of a soak in which the engine was too slow."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.shares import ShareLimit, share_in_stretches
from pytest_batchgpu.checks.verdicts import within
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict

_FAR_OVER = 2
_MOST_PERIODS = 20
_BATCHES_IN_A_PERIOD = 5


class TimeLimit(NamedTuple):
    seconds: Callable[[Outcome], float | None]
    limit_s: float
    percent: int
    setting: str


def too_slow(step: Step, rule: TimeLimit) -> Iterator[Finding]:
    """Look for a stretch with more records over the limit than its percentile allows.

    Records that run together have correlated latencies, so it takes several slow batches. Only at
    twice the limit do records count one by one.
    """
    # The first batch arrives all at once, so it is slower than any stretch of the night will be.
    first_batch = set(step.ids[: step.batch_size])
    allowed = 1 - rule.percent / 100

    def over(limit_s: float, *, in_bursts: bool) -> Iterator[Finding]:
        def is_slow(outcome: Outcome) -> bool | None:
            if outcome.error or outcome.id in first_batch:  # The errors gate judges failures.
                return None
            return (rule.seconds(outcome) or 0) > limit_s

        what = f"The share of records over {units.duration(limit_s)}"
        name = f"the {allowed:.0%} that {rule.setting} allows"
        share = ShareLimit(what, is_slow, allowed, name, in_bursts=in_bursts)
        return share_in_stretches(step, share)

    yield from over(rule.limit_s, in_bursts=True)
    yield from over(_FAR_OVER * rule.limit_s, in_bursts=False)


def too_few_a_second(step: Step, least: float) -> Iterator[Verdict]:
    """Yield a failure if a soak's slowest period is under the floor on throughput.

    The periods are of equal time, because a slow spell has few records. Each is credited with one
    batch more, for the records in flight at its ends.
    """
    periods = min(_MOST_PERIODS, len(step.outcomes) // (_BATCHES_IN_A_PERIOD * step.batch_size))
    if not step.kind.repeats_records or periods < 2:
        return
    period_s = (max(outcome.started_s for outcome in step.outcomes) - step.started_s) / periods
    good = Counter((o.started_s - step.started_s) // period_s for o in step.outcomes if o.good)
    slowest = min(range(periods), key=lambda period: good[period])
    if good[slowest] + step.batch_size < least * period_s:
        when = f"for {units.duration(period_s)}, from {units.duration(slowest * period_s)} into it,"
        what = f"The rate of correct records a second {when}"
        rate = good[slowest] / period_s
        yield within(what, rate, "min_correct_per_s", least, units.number, good[slowest])
