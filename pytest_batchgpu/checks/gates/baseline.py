"""A run is no worse than an earlier one. An improvement never fails."""

import math
from collections.abc import Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.drops import Flags, drop_in, share_name_of
from pytest_batchgpu.checks.every_step import undiluted
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.first_rules import good_by_first_rules, needs_the_first_rules
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.pairs import describe
from pytest_batchgpu.checks.verdicts import Show, all_of, decide, failed, skipped
from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.baseline import (
    Baseline,
    BaselineStage,
)
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import NAMES_A_BASELINE
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stats import finite

# For each limit: its default, and a difference too small to be anything but noise.
ALLOWANCES = {
    "max_throughput_drop": (0.2, 0.25),
    "max_latency_rise": (0.3, 0.1),
    "max_memory_rise": (0.1, 256 * 2**20),
    "max_cold_start_rise": (0.5, 5.0),
    "max_cache_drop": (0.4, 0),  # vLLM's cache can be a third smaller after a cold compile.
}


@gate(
    requires=NAMES_A_BASELINE,
    applies=lambda stage: stage.run.baseline is not None,
    tests=1,
    limits=list(ALLOWANCES),
    gathers=True,
    rank=140,
)
def baseline(stage: StageEvidence) -> Verdict:
    """Accuracy has not dropped since the baseline, and no cost has risen past its allowance."""
    old = stage.run.baseline
    main = stage.main
    if old is None:
        raise NoEvidence("No evidence: the run has no baseline.")
    new = baseline_of(stage.run)
    new.name = str(stage.folder or new.name)
    now = next(each for each in new.stages if each.stage == stage.number)
    before = old.counterpart(now)
    if before is None:
        if stage.limits.max_accuracy_drop is not None and not Judge.of(stage).decided_later:
            return failed(
                "gates.max_accuracy_drop cannot be checked: the baseline lacks this stage."
            )
        return skipped(
            f"The baseline has no stage with these {now.records:,} records.",
            f"That stage {stage.number} holds against the baseline: it has no such stage.",
        )
    return no_regression(old, new, now, Judge.of(stage), stage.pooled_main.outcomes, main.ids)


def no_regression(
    old: Baseline,
    new: Baseline,
    now: BaselineStage,
    judge: Judge,
    outcomes: Sequence[Outcome] = (),
    ids: Sequence[str] = (),
) -> Verdict:
    """Judge the stage ``now`` of ``new``, which must have a counterpart in ``old``.

    A run has the stage's ``outcomes``, repeats included, and the ``ids`` of its records in order.
    """
    limits = judge.limits
    before = old.counterpart(now)
    assert before, "refuse_unless_comparable comes first"
    rescored = []
    if needs_the_first_rules(old, new):
        rescored = [*filter(None, map(good_by_first_rules, (old, new), (before, now)))]
    by_first_rules = len(rescored) == 2
    goods = rescored if by_first_rules else [before.good, now.good]
    names = ids or map(str, range(now.records))
    flags = [(id_, a == "1", b == "1") for id_, a, b in zip(names, *goods, strict=True)]
    was_good = {id_: was for id_, was, _ in flags}
    lost = [each for each in outcomes if was_good.get(each.id) and not each.good]
    again = [o for o in outcomes if o.lap and o.record_id in was_good and not by_first_rules]
    repeats = [(each.record_id, was_good[each.record_id], each.good) for each in again]
    share_name = share_name_of(bool(new.has_gold))

    def drop(in_these: Sequence[Flags]) -> Finding:
        return drop_in(
            in_these,
            share_name=share_name,
            when="since the baseline",
            examples=map(describe, lost[:5]),
            bounded=True,
            wants=None if by_first_rules else "repeats",
        )

    accuracy = judge([drop(flags + repeats)])
    if repeats and not accuracy.failed:
        accuracy = all_of([accuracy, undiluted(judge, [drop(flags)])])
    if by_first_rules:
        accuracy.message += "\nBoth runs were scored by the older one's rules."
    elif old.fingerprint.scorer != new.fingerprint.scorer:
        accuracy.unproven.append(
            f"That {share_name.lower()} has not changed since the baseline: it had another scorer."
        )
    if reason := _why_costs_differ(old, new, before, now):
        message = f"Timing and memory were not compared with the baseline: {reason}."
        claim = f"That timing and memory hold against the baseline: {reason}."
        return all_of([accuracy, skipped(message, claim)])
    costs = list(_costs(before, now, limits))
    shapes = {stage.shape for stage in old.stages}
    if now.stage == next(stage.stage for stage in new.stages if stage.shape in shapes):
        costs += _rise(
            "Cold start", old.start_s, new.start_s, "max_cold_start_rise", limits, units.duration
        )
        costs += _cache_size(old.cache_tokens, new.cache_tokens, limits)
    verdict = all_of([accuracy, *costs])
    if verdict.failed and not accuracy.failed:
        verdict.message += "\n" + accuracy.message.splitlines()[0]
    verdict.message += "".join(f"\n{line}" for line in _cache_pressure(before, now))
    return verdict


def _why_costs_differ(
    old: Baseline, new: Baseline, before: BaselineStage, now: BaselineStage
) -> str | None:
    if not new.fingerprint.has_the_hardware_of(old.fingerprint):
        return f"the hardware differs ({old.fingerprint.hardware}, now {new.fingerprint.hardware})"
    if before.batch_size != now.batch_size:
        return (
            f"it ran stage {now.stage}'s records at batch {before.batch_size}, not {now.batch_size}"
        )
    return None


def _costs(before: BaselineStage, now: BaselineStage, limits: Limits) -> Iterator[Verdict]:
    limit, noise = _allowance("max_throughput_drop", limits)
    was = before.records_per_s
    rate = now.records_per_s
    ok = now.answered / max(now.elapsed_s - noise, 1e-9) >= was * (1 - limit)
    message = (
        f"Throughput went from {units.number(was)} to {units.number(rate)} records a second;"
        f" gates.max_throughput_drop allows {units.share(limit)}."
    )
    yield decide(
        ok, message, observed=1 - rate / was if was else None, limit=limit, samples=now.records
    )
    for name in ("p95", "p99"):
        old, new, least = (
            math.inf if seconds is None else seconds
            for seconds in (before.latency_s[name], now.latency_s[name], now.least_latency_s[name])
        )
        yield from _rise(
            f"{name} latency", old, new, "max_latency_rise", limits, units.duration, least
        )
    memories = [
        ("Peak VRAM", before.peak_vram_bytes, now.peak_vram_bytes),
        ("Peak RAM", before.peak_ram_bytes, now.peak_ram_bytes),
    ]
    measured = [memory for memory in memories if any(memory[1:])]
    for memory in measured or [("Peak memory", None, None)]:
        yield from _rise(*memory, "max_memory_rise", limits, units.size)


def _cache_size(old: int | None, new: int | None, limits: Limits) -> Iterator[Verdict]:
    limit, _ = _allowance("max_cache_drop", limits)
    if old and new:
        message = (
            f"The KV cache went from {old:,} to {new:,} tokens;"
            f" gates.max_cache_drop allows {units.share(limit)}."
        )
        drop = 1 - new / old
        yield decide(drop <= limit, message, observed=drop, limit=limit, samples=1)
    elif limits.max_cache_drop is not None:
        yield failed("The KV cache was not measured in both runs. gates.max_cache_drop needs it.")


def _cache_pressure(before: BaselineStage, now: BaselineStage) -> Iterator[str]:
    """Describe the changes in cache use and preemptions. Their harm is judged as lost speed."""
    for what, old, new, show in [
        ("Peak KV-cache use", before.peak_kv_cache, now.peak_kv_cache, units.share),
        ("Preemptions", before.preemptions, now.preemptions, units.number),
    ]:
        if old is not None and new is not None:
            yield f"{what} went from {show(old)} to {show(new)}."


def _rise(
    what: str,
    old: float | None,
    new: float | None,
    setting: str,
    limits: Limits,
    show: Show,
    at_least: float | None = None,
) -> Iterator[Verdict]:
    limit, noise = _allowance(setting, limits)
    if not old or new is None:
        message = f"{what} was not measured in both runs."
        asked = getattr(limits, setting) is not None
        yield decide(False, f"{message} gates.{setting} needs it.") if asked else skipped(message)
        return
    ok = (new if at_least is None else at_least) <= old * (1 + limit) + noise
    message = (
        f"{what} went from {show(old)} to {show(new)}; gates.{setting} allows {units.share(limit)}."
    )
    yield decide(ok, message, observed=finite(new / old - 1), limit=limit, samples=1)


def _allowance(setting: str, limits: Limits) -> tuple[float, float]:
    default, noise = ALLOWANCES[setting]
    asked = getattr(limits, setting)
    return default if asked is None else asked, noise
