"""The batch fits its window on 95 nights in 100, and nothing needs someone who is not there."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import REMEDIABLE, capacity_in
from pytest_batchgpu.checks import assumptions
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.gates.resume import resume
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.forecast import Forecast
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.forecast.model import forecast, job_model
from pytest_batchgpu.forecast.simulation import JobModel, simulate
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.window import (
    Night,
    acceptable_remainder,
    is_staffed,
    night_of,
)
from pytest_batchgpu.stats import percentile

_MARGIN = 1.1
"""A prompt this much longer than a measured one still counts as measured."""
_STRAY_SHARE = 0.05


@gate(applies=lambda stage: bool(stage.run.settings.window) and stage.sets_the_forecast, rank=150)
def window(stage: StageEvidence) -> Verdict:
    """At the 95th percentile, the forecast leaves at most ``max_remainder`` records unfinished.

    The real input's lengths must have been measured, and a restart must need no absent person.
    """
    settings, night, job, found = _forecast(stage)
    acceptable = acceptable_remainder(settings, job.records)
    faults = [
        *_unmeasured_lengths(stage, job),
        *_unproven_restarts(stage, settings, night, found),
        *_failed_on_the_real_input(stage),
        *(
            _too_slow(stage, settings, night, job, found)
            if found.remainder_p95 > acceptable
            else ()
        ),
    ]
    p50, p95 = (_when(night, found.forecast_s[name]) for name in ("p50", "p95"))
    figures = [
        f"{found.records:,} records finish after {p50} at the median, and {p95} at the 95th"
        f" percentile. They have {_when(night, found.deadline_s)}.",
        f"The chance of finishing is {units.share(found.chance)}, and at most"
        f" {found.most_records:,} records fit. Peak speed alone would promise"
        f" {units.duration(found.naive_s)}.",
    ]
    if (slowdown := job.job_slowdown) > 1:
        figures.append(
            f"Your job ran {slowdown:.1f} times slower than the stage,"
            " and the forecast uses its pace."
        )
    if job.pace.trend:
        figures.append(
            f"The engine kept slowing, by {1000 * job.pace.trend.per_record:.2%} in 1,000 records."
            f" Carried on, that makes the night {job.trend_slowdown:.2f} times as long."
        )
    return decide(
        not faults,
        "\n".join([*faults, *figures]),
        observed=found.forecast_s["p95"],
        limit=found.deadline_s,
        samples=len(job.pace.lengths),
        unproven=[
            *assumptions.of_the_pace(stage, settings, job),
            *assumptions.of_the_requests(stage),
            *assumptions.of_the_night(stage, settings, night, job, found),
        ],
    )


def forecast_of(stage: StageEvidence) -> Forecast:
    return _forecast(stage)[-1]


def _forecast(stage: StageEvidence) -> tuple[Window, Night, JobModel, Forecast]:
    pace_step = stage.pace_step

    settings = stage.run.settings.window
    if settings is None:
        raise NoEvidence("No evidence: there is no [window] table.")
    night = night_of(settings, stage.run.began)
    job = job_model(stage, pace_step, settings, night)
    return settings, night, job, forecast(stage, pace_step, settings, night, job)


def _too_slow(
    stage: StageEvidence, settings: Window, night: Night, job: JobModel, found: Forecast
) -> Iterator[str]:
    acceptable = acceptable_remainder(settings, job.records)
    over_s = found.forecast_s["p95"] - job.deadline_s
    yield (
        f"It does not fit: one night in 20 leaves {found.remainder_p95:,.0f} records or more"
        f" unfinished, and {acceptable:,.0f} are acceptable."
    )
    fixes = [f"send at most {found.most_records:,} records"] if found.most_records else []
    if math.isinf(over_s):
        yield "Interruptions come faster than the job recovers from them."
    else:
        owner = (
            f" ({settings.extension_owner} owns an extension)" if settings.extension_owner else ""
        )
        fixes.append(f"make the window {units.duration(over_s)} longer{owner}")
    for fix, other in [
        ("have the input ready when the window opens", replace(job, input_at_s=0)),
        ("use a machine that is not interrupted", replace(job, interruptions_per_s=0)),
    ]:
        if percentile(simulate(other).remainder, 95) <= acceptable:
            fixes.append(fix)
            if other.input_at_s < job.input_at_s:
                yield f"The input arrives too late, after {_when(night, job.input_at_s)}."
    yield f"To make it fit, {', or '.join(fixes or ['shorten the start-up, or the waits'])}."
    if (limit := capacity_in(stage.pace_step).limited_by) in REMEDIABLE:
        yield (
            f"The engine was limited by {limit}, so other settings may be faster. To look for them,"
            " run: batchgpu tune --config YOUR_SETTINGS --out tuned"
        )
    if any(later.batch_size > job.batch_size for later in stage.run.plan[stage.number :]):
        yield f"This is the pace at batch {job.batch_size}. The plan's later stages may be faster."


def _unmeasured_lengths(stage: StageEvidence, job: JobModel) -> Iterator[str]:
    if (real := stage.run.real_input) is None:
        return
    longest = max(o.prompt_chars for step in stage.saved.steps for o in step.answered)
    low = job.pace.lengths.min()
    high = job.pace.lengths.max()
    unlike = [not low / 2 <= length <= high * _MARGIN for length in real.by_size]
    strays = sum(unlike) / len(unlike)
    if real.longest > longest * _MARGIN:
        yield (
            f"The real input's lengths lie outside those measured: its longest prompt has"
            f" {real.longest:,} characters, and the longest answered had {longest:,}."
            " Run a rehearsal stage with this window.input."
        )
    elif strays > _STRAY_SHARE:
        yield (
            f"The real input's lengths lie outside those measured: {units.share(strays)} of it is"
            f" unlike the {low:,.0f} to {high:,.0f} characters that set the pace."
            " Give this stage a soak, or a longer one: it runs on a sample of the real input."
        )


def _failed_on_the_real_input(stage: StageEvidence) -> Iterator[str]:
    timing = stage.saved.timing
    if timing and (timing.failure or timing.seconds_per_record is None):
        cause = timing.failure or "It finished no record."
        yield f"Your job did not get through a sample of the real input. {cause}"


def _unproven_restarts(
    stage: StageEvidence, settings: Window, night: Night, found: Forecast
) -> Iterator[str]:
    if settings.interruptions_per_hour and resume(stage).failed:
        yield (
            "Interruptions are expected, but no job has been shown to resume after one."
            " The resume gate of a rehearsal stage has to pass."
        )
    if settings.auto_restart is False:
        minutes = range(0, math.ceil(max(1, min(found.forecast_s["p95"], night.length_s))), 60)
        alone = next((at for at in minutes if not is_staffed(settings, night.clock(at))), None)
        if alone is not None:
            clock = night.clock(alone)
            yield (
                "A restart needs a person,"
                f" and nobody is there{f' at {clock:%H:%M}' if clock else ''}."
                " Make the restart automatic, or cover the job with window.staffed_hours."
            )


def _when(night: Night, seconds: float) -> str:
    clock = night.clock(seconds) if abs(seconds) < 7 * 86400 else None
    return units.duration(seconds) + (f" ({clock:%a %H:%M %Z})" if clock else "")
