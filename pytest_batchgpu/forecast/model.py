"""From a stage's evidence and the ``[window]`` table to a forecast."""

import bisect
import math
import statistics
from dataclasses import replace

import numpy as np

from pytest_batchgpu.analysis import timeline
from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.evidence.forecast import Cost, Forecast
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.forecast.job_pace import job_slowdown
from pytest_batchgpu.forecast.simulation import JobModel, Verifying, simulate
from pytest_batchgpu.routes.sketch import Floats
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.window import Night
from pytest_batchgpu.stats import percentile

_READINGS = 8
"""Checking the input and writing a table take about as long as reading the input so many times."""


def job_model(stage: StageEvidence, step: Step, window: Window, night: Night) -> JobModel:
    """Describe the night's job for the simulation, at the pace that ``step`` measured."""
    if not step.answered:
        raise NoEvidence(
            "No evidence: no request was answered, so there is no pace to forecast from."
        )
    if step.arrival_rate:
        raise NoEvidence(
            "No evidence: a paced stage does not keep the engine full. Give it a soak."
        )
    run = stage.run
    real = stage.run.real_input
    resume = stage.saved.resume
    restarts = [
        s for trial in (resume.trials if resume else []) for s in trial.stops if s.restarted_s
    ]
    live = restarts[0] if restarts else None
    job_start_s = (live.recovery_s or 0.0) if live else 0.0
    # A job that loads its own model has shown that load in its recovery time.
    own_model = resume is not None and bool(restarts) and resume.trials[0].calls is None
    measured_load_s = 0.0 if own_model else run.start_s or 0.0
    start_s = job_start_s + (measured_load_s if window.model_load is None else 0.0)
    measured = run.settings.replica_count
    kills = [stop.redone for stop in restarts if stop.stop.startswith("kill")]
    pace = measure_pace(step, waves=run.settings.feed == "waves")
    slowdown = job_slowdown(stage, pace, step.batch_size)
    return JobModel(
        records=window.records or (real.records if real else 0),
        batch_size=max(1, step.batch_size * (window.replicas or measured) // measured),
        pace=pace,
        job_slowdown=slowdown.times,
        job_error=slowdown.error,
        output_s=job_start_s if run.settings.job.command is None else 0.0,
        handling_s=_READINGS * run.reading_s,
        records_since_the_pace=_records_since(stage, step),
        replica_slowdown=_replica_slowdown(stage, window.replicas or measured),
        lengths=_floats(real.by_size if real else [o.prompt_chars for o in step.answered]),
        lengths_in_order=_floats(real.by_order) if real else None,
        last_lengths=_floats(real.last) if real else None,
        ready_s=window.preparation,
        input_at_s=night.input_at_s,
        load_s=start_s + (window.model_load or 0.0),
        measured_start_s=start_s,
        interruptions_per_s=window.interruptions_per_hour / 3600,
        restart_wait_s=window.restart_wait,
        redone_records=max(kills[0], statistics.fmean(kills)) if kills else 0.0,
        deadline_s=night.length_s - window.handback,
        verifying=verifying_after(run) if run.settings.job.command is None else None,
    )


def verifying_after(run: Run) -> Verifying:
    scored = sum(len(step.scores) for stage in run.stages for step in stage.steps)
    scoring_s = sum(stage.scoring_s for stage in run.stages)
    margin = BAD_RECORDS.size_in(run.settings.limits)
    return Verifying(margin, scoring_s / scored if scored else 0)


def _replica_slowdown(stage: StageEvidence, replicas: int) -> float:
    """Extrapolate to more replicas. Each is assumed to slow the rest as a measured one did."""
    measured = stage.run.settings.replica_count
    if replicas <= measured:
        return 1.0
    efficiency = timeline.scaling_efficiency(stage.saved.steps)
    if efficiency is None:
        raise NoEvidence("No evidence: window.replicas needs this stage's scaling efficiency.")
    each = max(0.0, 1 / efficiency - 1) / (measured - 1)
    return (1 + each * (replicas - 1)) / (1 + each * (measured - 1))


def _records_since(stage: StageEvidence, step: Step) -> float:
    """Return the records that the engine serves between the step's middle and the night's start.

    That is negative for an engine that starts afresh.
    """
    half = len(step.outcomes) / 2
    if stage.run.start_s is not None:
        return -half
    steps = [each for saved in stage.run.stages for each in saved.steps]
    later = sum(len(each.outcomes) for each in steps if each.started_s > step.started_s)
    resume = stage.saved.resume
    timing = stage.saved.timing
    by_the_job = resume.trials[0].records - resume.from_the_stage if resume and resume.trials else 0
    return half + later + by_the_job + (len(timing.lengths) if timing else 0)


def forecast(
    stage: StageEvidence, step: Step, window: Window, night: Night, job: JobModel
) -> Forecast:
    nights = simulate(job)
    return Forecast(
        stage=stage.number,
        records=job.records,
        measured_on=step.label,
        opens=opens.isoformat() if (opens := night.clock(0)) else None,
        length_s=night.length_s,
        deadline_s=job.deadline_s,
        forecast_s={f"p{percent}": percentile(nights.finish_s, percent) for percent in (50, 95)},
        naive_s=job.records / _peak_records_per_s(step),
        chance=math.floor(1000 * np.mean(nights.finish_s <= job.deadline_s)) / 1000,
        expected_remainder=float(nights.remainder.mean()),
        remainder_p95=percentile(nights.remainder, 95),
        most_records=_most_records(job),
        spent_s=nights.spent_s | {"handing back": window.handback},
        cost=_costs(stage, window, job),
    )


def _most_records(job: JobModel) -> int:
    """The largest batch that is whole by the deadline on 95 nights in 100."""

    def fits(records: int) -> bool:
        return percentile(simulate(replace(job, records=records)).finish_s, 95) <= job.deadline_s

    if job.pace.trend:  # The time is no longer in proportion to the records.
        steady = _most_records(replace(job, pace=replace(job.pace, trend=None)))
        sizes = range(1, steady + 1, max(1, steady // 10_000))
        fitting = bisect.bisect(sizes, False, key=lambda records: not fits(records))
        return sizes[fitting - 1] if fitting else 0
    records = job.records
    for _ in range(2):  # The drain and the sampling noise depend a little on the size.
        sized = replace(job, records=max(records, job.batch_size))
        records = math.floor(percentile(simulate(sized).capacity, 5))
    records, cut = max(records, 1), max(1, records // 1000)
    while records > 0 and not fits(records):
        records = records - cut
        cut = 2 * cut
    return max(records, job.records if fits(job.records) else 0)


def _peak_records_per_s(step: Step) -> float:
    """Return the rate of the step's best second, which the naive forecast keeps up all night."""
    peak = timeline.peak_tokens_per_s(step)
    # A step of a second or two has no best second to speak of.
    mean = step.batch_size / statistics.fmean(outcome.wait_s for outcome in step.answered)
    tokens = statistics.fmean(outcome.output_tokens or 0 for outcome in step.answered)
    return max(mean, peak / tokens) if peak and tokens else mean


def _costs(stage: StageEvidence, window: Window, job: JobModel) -> dict[str, Cost]:
    """Return the cost at each price, from the window's start until the GPU is handed back.

    If both prices are given, only the spot machine is interrupted.
    """
    main = stage.main
    spot = window.spot_price_per_hour
    correct = job.records * main.good / len(main.ids)
    offers = {
        "on demand": (
            window.price_per_hour,
            job if spot is None else replace(job, interruptions_per_s=0),
        ),
        "spot": (spot, job),
    }
    costs = {}
    for name, (price, model) in offers.items():
        if price is not None:
            total = price * (float(simulate(model).finish_s.mean()) + window.handback) / 3600
            costs[name] = Cost(
                per_batch=total, per_1000_correct=1000 * total / correct if correct else None
            )
    return costs


def _floats(values: list[int] | list[float]) -> Floats:
    return np.array(values, float)
