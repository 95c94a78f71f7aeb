"""Turns a run into its row of the result."""

from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.tune.quality import judge_quality
from pytest_batchgpu.tune.result import Row
from pytest_batchgpu.tune.runs import CandidateRun


def row_of(name: str, tried: CandidateRun, reference: CandidateRun, settings: Settings) -> Row:
    report = tried.report
    stage = tried.last_stage
    row = Row(name=name, verdict="pass", folder=tried.folder.name, unproven=list(report.unproven))
    if (pace := tried.pace) and pace.records_per_s:
        row.records_per_s = pace.records_per_s
        row.error = pace.error * pace.records_per_s
        row.batch_size = pace.batch_size
        row.p99_s = pace.p99_s
        row.limited_by = pace.limited_by
        if (usual := reference.pace) and usual.records_per_s:
            row.gain = pace.records_per_s / usual.records_per_s
    if stage and stage.main.scored and tried.run.has_gold:
        row.accuracy = stage.main.correct / stage.main.scored
    if forecast := report.window:
        row.finish_s = forecast.forecast_s["p95"]
        row.cost = next((cost.per_batch for cost in forecast.cost.values()), None)
    if report.verdict != "pass":
        row.verdict = "dropped" if tried.tuning.dropped else "fail"
        row.findings = _causes(tried)
    if tried is reference or not (stage and reference.last_stage):
        return row
    loss, change = judge_quality(reference.last_stage, stage, settings)
    row.unproven = [*loss.unproven, *row.unproven]
    if loss.failed:
        row.verdict = "fail"
        row.answers = "worse"
        row.findings.append(loss.message)
    elif row.verdict == "pass":
        row.answers = change.short if change else "hold"
        row.verdict = "changed" if change and not change.allowed else "pass"
        row.findings += [change.message] if change else []
    return row


def _causes(tried: CandidateRun) -> list[str]:
    """What ended a run early is the cause of all its gates' failures."""
    endings = [stage.failure for stage in tried.run.stages if stage.failure]
    gates = [f"{each.label}: {each.message}" for each in tried.report.verdicts if each.failed]
    return endings or gates or [tried.report.reason]
