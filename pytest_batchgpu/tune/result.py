"""The content of tune.json, and how a run becomes a row of it."""

from typing import Literal

from msgspec import Struct

from pytest_batchgpu.evidence.bounds import ACCURACY_DROP
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.tune.quality import judge_quality
from pytest_batchgpu.tune.runs import CandidateRun

Standing = Literal["pass", "changed", "fail", "dropped", "not tried"]


class CandidateRow(Struct, kw_only=True):
    name: str
    verdict: Standing
    """``changed`` is more change than the user allows, with no loss seen."""
    records_per_s: float | None = None
    error: float | None = None
    """The standard error of ``records_per_s``."""
    gain: float | None = None
    """Its speed over the reference's."""
    batch_size: int | None = None
    accuracy: float | None = None
    accuracy_drop: float | None = None
    """The most that it can be below the reference's, at 95% confidence."""
    answers: str = ""
    """In a few words, how they compare with the reference's."""
    p99_s: float | None = None
    limited_by: str | None = None
    finish_s: float | None = None
    """The forecast's 95th percentile."""
    cost: float | None = None
    findings: list[str] = []
    unproven: list[str] = []
    folder: str | None = None


class SearchResult(Struct, kw_only=True):
    candidates: list[CandidateRow] = []
    """The reference comes first."""
    recommended: str | None = None
    gain: float | None = None
    """The recommended candidate's, in its second run."""
    reason: str = "The search has not finished. Run the same command again to resume."
    notes: list[str] = []
    unproven: list[str] = []


def row_of(
    name: str, tried: CandidateRun, reference: CandidateRun, settings: Settings
) -> CandidateRow:
    report = tried.report
    stage = tried.last_stage
    row = CandidateRow(
        name=name, verdict="pass", folder=tried.folder.name, unproven=list(report.unproven)
    )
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
    row.accuracy_drop = loss.bounds.get(ACCURACY_DROP.name)
    if loss.failed:
        row.verdict = "fail"
        row.answers = "worse" if loss.verdict == "fail" else "may be worse"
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
