"""The engine held the batch size that a stage claims, or was full before it."""

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import (
    NEARLY_FULL,
    Capacity,
    capacity_in,
    emptiest_step,
    has_queued,
)
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.verdicts import all_of, decide, each_step, skipped, within
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.verdict import Verdict

UNVERIFIED = "That the engine ran the batch at once: its figures leave the batch size unverified."
_MORE_CACHE = (
    "A larger batch will not help, but more cache would. In vLLM, set engine_args.kv_cache_dtype ="
    ' "fp8" (it changes some answers), raise gpu_memory_utilization if it is under 1, or use more'
    " GPUs."
)
_MORE_PREFILL = (
    "It admits only so many prompt tokens at a time. A larger batch will not help. In vLLM, a"
    " larger engine_args.max_num_batched_tokens admits more."
)


@gate(limits=["min_batch_held"], rank=30)
def batch_size(stage: StageEvidence) -> Verdict:
    """The engine held the batch, unless its KV cache or its prefill budget was full first.

    A cap below the batch size fails, and so does a harness that could not keep up. Without the
    engine's own figures, the gate is skipped.
    """
    every_step = each_step(stage, lambda step: _judge(stage, step))
    if every_step.failed:
        return every_step
    # A full bridge must not stand in for a main step that is unverified.
    verdict = _judge(stage, stage.main)
    emptiest = emptiest_step(stage)
    if emptiest is not stage.main:
        other = _judge(stage, emptiest)
        verdict.message += f"\nIn the {emptiest.label}: {other.message}"
        verdict.unproven += other.unproven
    return verdict


def _judge(stage: StageEvidence, step: Step) -> Verdict:
    found = capacity_in(step)
    verdict = _held(step, found, stage.run.cache_tokens)
    floor = stage.limits.min_batch_held
    if floor is None or step.arrival_rate or not step.kind.sustained:
        return verdict
    share = None if found.held is None else found.held / step.batch_size
    what = "The share of the batch that the engine held"
    reached = within(what, share, "min_batch_held", floor, units.share, verdict.samples)
    if reached.failed:
        reached.message += f" {verdict.message}"
    return all_of([verdict, reached])


def _held(step: Step, found: Capacity, cache_tokens: int | None) -> Verdict:
    size = step.batch_size
    load = step.load
    held = f"The engine held {found.held} of {size} records at once"

    def verdict(ok: bool, message: str) -> Verdict:
        short = ok and found.limited_by
        unproven = (
            [f"That batch size {size} is sound: the engine held {found.held}."] if short else []
        )
        samples = load.readings if load else 0
        return decide(
            ok, message, observed=found.held, limit=size, samples=samples, unproven=unproven
        )

    if step.arrival_rate:
        return skipped(
            f"The step was paced by arrival rate; at most {step.peak_in_flight} were in flight.",
            "That the batch size is reached: the stage was paced by arrival rate.",
        )
    if step.peak_in_flight < size:
        sent = step.peak_in_flight
        return verdict(False, f"Only {sent} requests were ever in flight, not {size}.")
    if load is None or found.held is None:
        return _unverified(step)
    match found.limited_by:
        case None:
            return verdict(True, f"{held}.")
        case "kv_cache":
            cache = f"KV cache of {cache_tokens:,} tokens" if cache_tokens else "KV cache"
            preempted = f" (preemptions: {load.preemptions:,})" if load.preemptions else ""
            return verdict(True, f"{held}, because its {cache} was full{preempted}. {_MORE_CACHE}")
        case "prefill":
            return verdict(True, f"{held}, because its prefill budget was full. {_MORE_PREFILL}")
        case "harness":
            return verdict(
                False,
                f"{held}, and had no queue: the harness could not keep up. It ran"
                f" {units.duration(step.harness_lag_s)} late, on {step.harness_cpu:.0%} of a core."
                " Give pytest a core of its own, or lower the batch size.",
            )
    if found.cap is not None:
        cause = "it has a cap" if found.limited_by == "max_num_seqs" else "it may have a cap"
        return verdict(
            False,
            f"The engine ran at most {found.cap} of {size} records at once, and queued up to"
            f" {load.peak_waiting}: {cause}. Raise it (vLLM: engine_args.max_num_seqs), or lower"
            " the batch size.",
        )
    if not has_queued(load) and load.peak_running < NEARLY_FULL * size:
        unseen = verdict(True, f"{held}, and had no queue. Does a gateway hold requests back?")
        unseen.verdict = "skip"
        return unseen
    return verdict(True, f"{held}. It has no cap below that, and its figures do not say why.")


def _unverified(step: Step) -> Verdict:
    size = step.batch_size
    load = step.load
    seen = f"showed at most {load.peak_running} running" if load else "has no figures of its own"
    verdict = skipped(f"Unverified: {size} requests were in flight, but the engine {seen}.")
    verdict.observed = step.peak_in_flight
    verdict.limit = size
    verdict.unproven = [UNVERIFIED]
    return verdict
