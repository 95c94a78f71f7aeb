"""Records come back in time. A failed request counts as infinitely slow."""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import harness_was_slow
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.slow_spells import TimeLimit, too_few_a_second, too_slow
from pytest_batchgpu.checks.tail import Tail, no_gross_tail
from pytest_batchgpu.checks.verdicts import all_of, each_step, failed, skipped, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import ALWAYS, Condition, StageAhead
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stats import percentile


class _Percentile(NamedTuple):
    """A limit on one percentile of a time."""

    what: str
    percent: int
    seconds: Callable[[Outcome], float | None]
    setting: str

    def of(self, outcomes: list[Outcome]) -> float | None:
        """Return the percentile, or None unless every outcome has the time."""
        times = [seconds for seconds in map(self.seconds, outcomes) if seconds is not None]
        return percentile(times, self.percent) if 0 < len(times) == len(outcomes) else None


_PERCENTILES = [
    *(_Percentile(f"p{p} latency", p, attrgetter("wait_s"), f"max_p{p}") for p in (99, 95, 50)),
    _Percentile(
        "p95 time to first token", 95, lambda o: math.inf if o.error else o.ttft_s, "max_ttft_p95"
    ),
]


def _jobs_batch_size(stage: StageAhead) -> int:
    largest = max(each.batch_size for each in stage.stages)
    return stage.settings.limits.throughput_batch_size or largest


_AT_THE_JOBS_BATCH_SIZE = Condition(
    lambda stage: stage.plan.batch_size >= _jobs_batch_size(stage),
    "no stage reaches gates.throughput_batch_size. Lower that, or add such a stage.",
)


@gate(
    limits={
        **dict.fromkeys([*(each.setting for each in _PERCENTILES), "max_tail_ratio"], ALWAYS),
        "min_correct_per_s": _AT_THE_JOBS_BATCH_SIZE,
    },
    rank=70,
)
def latency(stage: StageEvidence) -> Verdict:
    """The latency and throughput limits hold. Without ``max_p99``, there is no gross tail.

    A gross tail is a p99 of over a second, and over ``max_tail_ratio`` times the median.
    """

    def judge(step: Step) -> Verdict:
        control = stage.main if step.kind.hard_records else None
        whole = _in_time(step, stage.limits, control)
        spells = [] if whole.failed else _slow_stretches(step, stage.limits)
        verdict = Judge.of(stage)([whole, *spells, *_throughput(stage, step)])
        return blame_a_slow_harness(verdict, step)

    return each_step(stage, judge)


def _in_time(step: Step, limits: Limits, control: Step | None = None) -> Verdict:
    """Judge a whole step's latencies.

    With a ``control``, a limit grows by as much as records like this step's were slow there.
    """
    if not step.answered:
        return failed("No request was answered, so every latency is infinite.")
    verdicts = [
        _percentile_within(step, each, limit, control) for each, limit in percentile_limits(limits)
    ]
    if checks_the_tail(step, limits):
        verdicts.append(no_gross_tail(step, limits))
    return all_of(verdicts or [skipped("No limit on latency is set.")])


def blame_a_slow_harness(verdict: Verdict, step: Step) -> Verdict:
    """Add to a verdict that the harness was the bottleneck, if it was."""
    if harness_was_slow(step):
        verdict.message += (
            f"\nThe harness was the bottleneck (it ran {units.duration(step.harness_lag_s)} late,"
            f" on {step.harness_cpu:.0%} of a core), so the engine may be faster than this."
            " Give pytest a core of its own."
        )
        verdict.unproven.append("That this is the engine's top speed: the harness limited it.")
    return verdict


def percentile_limits(limits: Limits) -> list[tuple[_Percentile, float]]:
    return [(each, limit) for each in _PERCENTILES if (limit := getattr(limits, each.setting))]


def checks_the_tail(step: Step, limits: Limits) -> bool:
    """Whether a gross tail fails the step. A fresh engine's lazy set-up is allowed one."""
    by_default = limits.max_p99 is None and not step.kind.fresh_engines
    return by_default or limits.max_tail_ratio is not None


def _percentile_within(
    step: Step, figure: _Percentile, limit: float, control: Step | None
) -> Verdict:
    observed = figure.of(step.outcomes)
    verdict = within(
        figure.what,
        observed,
        figure.setting,
        limit,
        units.duration,
        len(step.outcomes),
        unavailable="The engine does not stream.",
    )
    if observed == math.inf:
        verdict.message += f" {units.count(len(step.failed), 'request')} failed."
    elif verdict.failed and control and _is_explained(step, figure, limit, control):
        verdict.verdict = "pass"
        verdict.message += f" Such records were as slow in the {control.name} step."
        verdict.unproven.append(f"That the {step.label} meets its limit. {verdict.message}")
    return verdict


def _is_explained(step: Step, figure: _Percentile, limit: float, control: Step) -> bool:
    """Whether the step is over its limit by no more than records like its own were in ``control``.

    Those are the same records, or the first batch, which like most of the step arrives all at once.
    The median is compared too, so that one straggler in the control cannot excuse a slow step.
    """
    usual = figure.of(control.answered)

    def explains(ids: set[str], compared: _Percentile) -> bool:
        observed = compared.of(step.outcomes)
        alike = compared.of([outcome for outcome in control.answered if outcome.id in ids])
        return bool(observed and alike and usual and observed <= limit * max(1, alike / usual))

    return all(
        explains(set(step.ids), each) or explains(set(control.ids[: control.batch_size]), each)
        for each in (figure, figure._replace(percent=50))
    )


def _throughput(stage: StageEvidence, step: Step) -> Iterator[Verdict]:
    """Apply ``min_correct_per_s``, which is meant for the batch size that the job will use."""
    least = stage.limits.min_correct_per_s
    if least and step.kind.sustained and _AT_THE_JOBS_BATCH_SIZE.holds(stage.ahead):
        rate = step.good / step.elapsed_s
        what = "The rate of correct records a second"
        yield within(what, rate, "min_correct_per_s", least, units.number, len(step.outcomes))
        yield from too_few_a_second(step, least)


def _slow_stretches(step: Step, limits: Limits) -> list[Finding]:
    if not step.kind.repeats_records:
        return []
    rules = [
        TimeLimit(each.seconds, limit, each.percent, f"gates.{each.setting}")
        for each, limit in percentile_limits(limits)
    ]
    if checks_the_tail(step, limits):
        tail = Tail(step, limits)
        rules.append(TimeLimit(tail.adjusted_s, tail.limit_s, 99, "gates.max_tail_ratio"))
    return [found for rule in rules for found in too_slow(step, rule)]
