"""The content of report.json, from which every other report is drawn."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct, field, structs

from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.analysis.capacity import Capacity, LimitedBy, capacity_in
from pytest_batchgpu.checks.breakdown import Kind, worth_showing
from pytest_batchgpu.checks.conclusion import Conclusion, conclude
from pytest_batchgpu.checks.gates.answers import census_of
from pytest_batchgpu.checks.gates.reuse import MODES, StudyMode, mode_of
from pytest_batchgpu.checks.gates.window import forecast_of
from pytest_batchgpu.checks.pairs import pair_up
from pytest_batchgpu.checks.shares import interval
from pytest_batchgpu.checks.table import rank_of
from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.evidence.forecast import Forecast
from pytest_batchgpu.evidence.run import FORMAT, Run
from pytest_batchgpu.evidence.samples import Replica, Usage
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.stage import StageEvidence, forecast_stage
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.trials import Resume
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.steps import MAIN
from pytest_batchgpu.stats import percentile

_STILL_GROWING = 1.1
"""A larger batch has to be this much faster to count as a gain."""


class PartFigures(Struct):
    """One field of the gold answers, or one class of them."""

    kind: Kind
    name: str
    records: int
    correct: int


class StepFigures(Struct, kw_only=True):
    stage: int
    step: str
    records: int
    batch_size: int
    finished: bool
    correct: int | None
    scored: int
    """The records that have a gold answer, which those of window.input do not."""
    accuracy_interval: tuple[float, float] | None
    accuracy_by: list[PartFigures]
    errors: int
    refusal_share: float | None
    commonest_share: float | None
    """The share of the different prompts that got the commonest answer."""
    elapsed_s: float
    latency_s: dict[str, float | None]
    """Infinity is written as null."""
    ttft_s: dict[str, float | None]
    records_per_s: float
    correct_per_s: float | None
    output_tokens_per_s: float | None
    peak_in_flight: int
    batch_size_reached: int | None
    """The most records that ran at once, by the engine's own figures."""
    batch_size_held: int | None
    """Their median, while the engine was fed."""
    limited_by: LimitedBy | None
    peak_kv_cache: float | None
    median_kv_cache: float | None
    preemptions: int | None
    drift: float | None
    usage: Usage
    became_wrong: list[str]
    became_right: list[str]


class ReplicaFigures(Struct, kw_only=True):
    replica: Replica
    stage: int
    records: int
    errors: int
    accuracy: float | None
    latency_s: dict[str, float | None]
    utilization: float | None


class ModelFigures(Struct, kw_only=True):
    model: str
    stage: int
    records: int
    errors: int
    accuracy: float | None
    latency_s: dict[str, float | None]


class Report(Conclusion, kw_only=True, omit_defaults=True):
    format: int
    demo: bool
    stages: list[StepFigures]
    steps: list[StepFigures]
    """Bridge steps, and all the others that are not a stage's own."""
    verdicts: list[Verdict] = field(name="gates")
    throughput_peaks_at: int | None
    start_s: float | None
    cache_tokens: int | None
    replicas: list[ReplicaFigures]
    models: list[ModelFigures]
    scaling_efficiency: float | None
    resume: dict[int, Resume]
    reuse: dict[str, StudyMode]
    fingerprint: Fingerprint
    changed_since_baseline: list[str] | None
    overrides: list[str]
    notes: list[str]
    window: Forecast | None = None


def build_report(
    run: Run, session: SessionRecord, verdicts: Sequence[Verdict], overrides: Sequence[str] = ()
) -> Report:
    figures = [
        _figures(StageEvidence(run, stage.number), step)
        for stage in run.stages
        for step in stage.steps
    ]
    stages = [each for each in figures if each.step == MAIN.name]
    changes = None
    if old := run.baseline:
        changes = run.fingerprint.changes_since(old.fingerprint, run.baseline_probe, run.probe)
    return Report(
        **structs.asdict(conclude(run, session, verdicts)),
        format=FORMAT,
        demo=run.demo,
        stages=stages,
        steps=[each for each in figures if each.step != MAIN.name],
        verdicts=sorted(verdicts, key=lambda each: (each.stage, rank_of(each.name))),
        throughput_peaks_at=_peak(stages),
        start_s=run.start_s,
        cache_tokens=run.cache_tokens,
        replicas=list(_replicas(run)),
        scaling_efficiency=timeline.scaling_efficiency(forecast_stage(run).saved.steps),
        resume={stage.number: stage.resume for stage in run.stages if stage.resume},
        reuse=dict(_study(StageEvidence(run, run.through))),
        fingerprint=run.fingerprint,
        changed_since_baseline=changes,
        overrides=list(overrides),
        notes=run.notes,
        models=list(_models(run)),
        window=_window(forecast_stage(run)),
    )


def _figures(stage: StageEvidence, step: Step) -> StepFigures:
    answered = step.answered
    seconds = max(step.elapsed_s, 1e-6)
    has_gold = any(outcome.correct is not None for outcome in step.outcomes)
    correct = step.correct if has_gold else None
    tokens = [outcome.output_tokens for outcome in answered if outcome.output_tokens is not None]
    scored = max(step.scored, step.correct) if has_gold else 0
    pairs = pair_up(stage, step)
    census = census_of(step)
    load = step.load
    capacity = capacity_in(step) if step.finished else Capacity(None)
    return StepFigures(
        stage=stage.number,
        step=step.name,
        records=len(step.ids),
        batch_size=step.batch_size,
        finished=step.finished,
        correct=correct,
        scored=scored,
        accuracy_interval=interval(step, step.correct, scored) if scored else None,
        accuracy_by=[
            PartFigures(part.kind, part.name, len(part.outcomes), part.correct)
            for part in worth_showing(stage, step)
        ],
        errors=len(step.failed),
        refusal_share=census.refusal_share,
        commonest_share=census.commonest_share,
        elapsed_s=step.elapsed_s,
        latency_s=_percentiles([outcome.wait_s for outcome in step.outcomes]),
        ttft_s=_percentiles([outcome.ttft_s for outcome in answered if outcome.ttft_s is not None]),
        records_per_s=len(answered) / seconds,
        correct_per_s=None if correct is None else correct / seconds,
        output_tokens_per_s=sum(tokens) / seconds if 0 < len(tokens) == len(answered) else None,
        peak_in_flight=step.peak_in_flight,
        batch_size_reached=load.peak_running if load else None,
        batch_size_held=capacity.held,
        limited_by=capacity.limited_by,
        peak_kv_cache=load.peak_kv_cache if load else None,
        median_kv_cache=load.fed.kv_cache if load and load.fed else None,
        preemptions=load.preemptions if load else None,
        drift=timeline.drift(step) if step.kind.repeats_records else None,
        usage=step.usage,
        became_wrong=[p.after.id for p in pairs if p.before.good and not p.after.good],
        became_right=[p.after.id for p in pairs if p.after.good and not p.before.good],
    )


def _replicas(run: Run) -> Iterator[ReplicaFigures]:
    mains = [
        (stage.number, step) for stage in run.stages for step in stage.steps if step.kind is MAIN
    ]
    for (number, step), replica in itertools.product(mains, run.replicas):
        own = [outcome for outcome in step.outcomes if outcome.replica == replica.number]
        busy = [step.usage.utilization_by_gpu.get(uuid) for uuid in replica.gpus]
        yield ReplicaFigures(
            replica=replica,
            stage=number,
            records=len(own),
            errors=sum(outcome.error is not None for outcome in own),
            accuracy=sum(outcome.good for outcome in own) / len(own)
            if own and run.has_gold
            else None,
            latency_s=_percentiles([outcome.wait_s for outcome in own]),
            utilization=max((value for value in busy if value is not None), default=None),
        )


def _models(run: Run) -> Iterator[ModelFigures]:
    for stage in run.stages:
        outcomes = [each for step in stage.steps if step.kind is MAIN for each in step.outcomes]
        for model in sorted({each.asked_model for each in outcomes if each.asked_model}):
            own = [outcome for outcome in outcomes if outcome.asked_model == model]
            yield ModelFigures(
                model=model,
                stage=stage.number,
                records=len(own),
                errors=sum(outcome.error is not None for outcome in own),
                accuracy=sum(each.good for each in own) / len(own) if run.has_gold else None,
                latency_s=_percentiles([outcome.wait_s for outcome in own]),
            )


def _percentiles(values: list[float]) -> dict[str, float | None]:
    return {
        f"p{percent}": percentile(values, percent) if values else None for percent in (50, 95, 99)
    }


def _peak(stages: Sequence[StepFigures]) -> int | None:
    """The batch size past which throughput stopped growing, if it did."""
    best: dict[int, float] = {}
    for stage in filter(lambda each: each.finished, stages):
        rate = stage.records_per_s if stage.correct_per_s is None else stage.correct_per_s
        best[stage.batch_size] = max(rate, best.get(stage.batch_size, 0))
    for size, _ in itertools.pairwise(sorted(best)):
        beyond = max(rate for other, rate in best.items() if other > size)
        if 0 < beyond < _STILL_GROWING * best[size]:
            return size
    return None


def _window(stage: StageEvidence) -> Forecast | None:
    try:
        return forecast_of(stage) if stage.run.settings.window else None
    except NoEvidence:
        return None


def _study(stage: StageEvidence) -> Iterator[tuple[str, StudyMode]]:
    try:
        yield from [(kind.name, mode_of(stage, kind)) for kind in MODES]
    except NoEvidence:
        return
