"""What a forecast takes on trust, for the list of what a pass did not prove."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.evidence.forecast import Forecast
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.forecast.simulation import JobModel
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.window import Night, is_staffed, shortest_night

_ROUGH = 0.03
_WITHOUT_HTTP = ("vllm", "transformers")
"""These engines do the same work for a stage's request as for the night's."""


def of_the_pace(stage: StageEvidence, settings: Window, job: JobModel) -> Iterator[str]:
    run = stage.run
    plan = stage.plan
    pace = job.pace
    longer = "Raise window.soak_budget." if plan.soak_ends_early else "Give the stage a soak."
    was_the_whole_night = plan.soak_ends_early and len(stage.pace_step.ids) >= job.records
    error = pace.relative_error(job.lengths)
    if not (pace.steady or was_the_whole_night):
        yield f"That the pace is steady: the forecast's step was mostly fill and drain. {longer}"
    elif plan.soak_ends_early and stage.pace_step.elapsed_s > (plan.soak_s or 0) and error > _ROUGH:
        yield f"That the pace is known to within {error:.0%}: the soak ended first. {longer}"
    if pace.trend:
        yield "That the engine goes on slowing at the measured rate, and no faster."
    if (settings.replicas or 0) > run.settings.replica_count:
        yield f"That {settings.replicas} replicas keep the pace: it is extrapolated from fewer."
    if run.real_input is None:
        yield "That the real records are like the dataset's. Name them in window.input."
    elif not run.real_input.rehearsed:
        yield (
            "That the real answers are as long as the rehearsed ones: no record of this"
            " window.input was run. Rehearse with it."
        )
    elif not plan.soak_s:
        yield "That the real answers are as long as the dataset's. Give the stage a soak."


def of_the_requests(stage: StageEvidence) -> Iterator[str]:
    """List how the night's requests may differ from the rehearsed ones."""
    settings = stage.run.settings
    step = stage.pace_step
    command = str(settings.job.command)
    largest = max(each.batch_size for each in settings.stage)
    if largest != step.batch_size and settings.job.command is None:
        yield (
            f"That the pace holds at batch {largest}, which batchgpu run --config takes: the"
            f" forecast is for batch {step.batch_size}. Pass that as --batch-size."
        )
    if "{rows}" in command:
        yield "That your job's requests are the stages': it builds its own."
    if settings.job.command and stage.run.real_input and stage.saved.timing is None:
        yield "That your job keeps its pace on the real input: it was not timed on it."
    if any(outcome.lap for outcome in step.outcomes):
        yield "That the soak sent exactly the night's prompts: a repeated one had a tag in front."
    was_streamed = any(outcome.ttft_s is not None for outcome in step.answered)
    if was_streamed and settings.engine not in _WITHOUT_HTTP:
        yield (
            "That whole replies come at the same pace: a stage streams them, and on a server it"
            " adds fields that keep caches out and return token ids."
        )


def of_the_night(
    stage: StageEvidence, settings: Window, night: Night, job: JobModel, found: Forecast
) -> Iterator[str]:
    run = stage.run
    p95 = found.forecast_s["p95"]
    if p95 <= job.deadline_s < p95 + found.spent_s["records"] * (job.hidden_slowdown - 1):
        yield (
            "That the engine keeps its pace all night: a slowdown too slight for this rehearsal to"
            " show would overrun the window. Give the stage a longer soak."
        )
    if run.start_s is None and settings.model_load is None:
        yield (
            "That the model's load time fits too: the server was already running."
            " Set window.model_load."
        )
    if not settings.interruptions_per_hour:
        yield "That the batch fits if it is interrupted. Set window.interruptions_per_hour."
    elif settings.auto_restart is None:
        yield "That a restart is automatic. Say so in window.auto_restart."
    if found.chance < 1 and not (
        settings.extension_owner and is_staffed(settings, night.clock(night.length_s))
    ):
        yield "That the window can be extended on a bad night: no owner is there when it ends."
    short = shortest_night(settings, night)
    if short.length_s - settings.handback < p95 <= job.deadline_s:
        yield (
            f"That the batch fits on the night of {short.clock(0):%Y-%m-%d},"
            f" which a clock change cuts to {units.duration(short.length_s)}."
        )
