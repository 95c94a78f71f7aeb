"""The tables that the terminal, the Markdown and the HTML report share. A header comes first."""

from collections.abc import Callable, Sequence

from pytest_batchgpu import checks, units
from pytest_batchgpu.analysis.census import shares_line
from pytest_batchgpu.checks.gates.reuse import StudyMode
from pytest_batchgpu.evidence.forecast import Forecast
from pytest_batchgpu.evidence.verdict import LabelChange, label
from pytest_batchgpu.plan.steps import STEPS
from pytest_batchgpu.report.document import Report, StepFigures
from pytest_batchgpu.text import abbreviate, one_line

Table = list[list[str]]

CHANGED_LABELS = "Changed labels"
_MOST_PARTS = 20
_STEP_COLUMNS: dict[str, Callable[[StepFigures], str]] = {
    "step": lambda s: f"{s.stage} {s.step}" + ("" if s.finished else " (cut short)"),
    "records": lambda s: f"{s.records:,}",
    "batch": lambda s: str(s.batch_size),
    "held": lambda s: units.number(s.batch_size_held),
    "limited by": lambda s: s.limited_by or "",
    "errors": lambda s: f"{s.errors:,}",
    "accuracy": lambda s: units.share((s.correct or 0) / s.scored if s.scored else None),
    "time": lambda s: units.duration(s.elapsed_s),
    "correct/s": lambda s: units.number(s.correct_per_s),
    "tokens/s": lambda s: units.number(s.output_tokens_per_s),
    "TTFT p50": lambda s: units.duration(s.ttft_s["p50"]),
    "p50": lambda s: units.duration(s.latency_s["p50"]),
    "p99": lambda s: units.duration(s.latency_s["p99"]),
    "KV peak": lambda s: units.share(s.peak_kv_cache),
    "preempted": lambda s: units.number(s.preemptions),
    "VRAM": lambda s: units.size(s.usage.peak_vram_bytes),
    "RAM": lambda s: units.size(s.usage.peak_ram_bytes),
}
_STUDY_ROWS: dict[str, Callable[[StudyMode], str]] = {
    "Wall-clock time": lambda m: units.duration(m.wall_clock_s),
    "Model loads": lambda m: str(m.model_loads),
    "Cold start per question": lambda m: units.duration(m.cold_start_per_question_s),
    "Effective batch size": lambda m: units.number(m.effective_batch_size),
    "Peak decode tokens/s": lambda m: units.number(m.peak_decode_tokens_per_s),
    "Mean GPU utilization": lambda m: units.share(m.mean_utilization),
    "Time computing": lambda m: units.share(m.computing_share),
    "Time idle with a model": lambda m: units.share(m.idle_share),
    "Joules per correct answer": lambda m: units.number(m.energy_per_correct_j),
    "Accuracy": lambda m: units.share(m.accuracy),
}


def tables(report: Report) -> dict[str, Table]:
    """Those that this run has something for, by title."""
    every = {
        "Steps": _steps(report),
        "Accuracy by field or class": _parts(report.stages[-1]) if report.stages else [],
        CHANGED_LABELS: _changed_labels(report),
        "Replicas": _replicas(report) if report.replicas else [],
        "Models": _models(report) if report.models else [],
        "Reuse or reload": _study(report),
        "Window": _window(report.window) if report.window else [],
    }
    return {title: table for title, table in every.items() if table}


def remarks(report: Report) -> list[str]:
    lines = list(report.notes)
    if report.stages and (last := report.stages[-1]).refusal_share is not None:
        lines.append(
            f"In stage {last.stage}, {shares_line(last.refusal_share, last.commonest_share)}"
        )
    if report.cache_tokens:
        lines.append(f"The engine's KV cache holds {report.cache_tokens:,} tokens.")
    if report.stages and report.stages[-1].limited_by:
        wanted = label(checks.batch_size.name, report.stages[-1].stage)
        lines += [v.message for v in report.verdicts if v.label == wanted and not v.failed]
    if report.scaling_efficiency:
        lines.append(
            f"The replicas' scaling efficiency is {units.share(report.scaling_efficiency)}."
        )
    if report.throughput_peaks_at:
        lines.append(f"Throughput stopped growing past batch {report.throughput_peaks_at}.")
    lines += [
        f"Over stage {step.stage}'s soak the engine's speed changed by {-step.drift:+.1%}."
        for step in report.steps
        if step.drift is not None
    ]
    if report.changed_since_baseline is not None:
        compared = [v for v in report.verdicts if v.name == checks.baseline.name and v.samples]
        lines += [v.message.splitlines()[0] for v in compared[-1:] if not v.failed]
        lines += [
            f"Changed since the baseline: {change}" for change in report.changed_since_baseline
        ]
    if report.overrides:
        lines.append(f"Judged again with: {' '.join(report.overrides)}")
    return lines


def _steps(report: Report) -> Table:
    order = list(STEPS)
    steps = sorted(report.stages + report.steps, key=lambda s: (s.stage, order.index(s.step)))
    return without_empty_columns(
        [[*_STEP_COLUMNS], *([s(step) for s in _STEP_COLUMNS.values()] for step in steps)]
    )


def without_empty_columns(table: Table) -> Table:
    columns = zip(*table, strict=True)
    filled = [column for column in columns if set(column[1:]) - {"n/a", ""}]
    return [list(row) for row in zip(*filled, strict=True)]


def _parts(stage: StepFigures) -> Table:
    """List the least accurate. report.json has them all."""
    parts = sorted(stage.accuracy_by, key=lambda part: part.correct / part.records)
    rows = [
        [f"{p.kind} {one_line(p.name, 60)}", f"{p.records:,}", units.share(p.correct / p.records)]
        for p in parts[:_MOST_PARTS]
    ]
    cut = f", worst {_MOST_PARTS} of {len(parts):,}" if len(parts) > _MOST_PARTS else ""
    return [[f"stage {stage.stage}{cut}", "records", "accuracy"], *rows] if rows else []


def _changed_labels(report: Report) -> Table:
    changed = [verdict.changes for verdict in report.verdicts if verdict.changes]
    return label_changes(changed[-1]) if changed else []


def label_changes(changes: Sequence[LabelChange]) -> Table:
    """List the commonest changes. report.json has them all, with every id."""
    commonest = sorted(changes, key=lambda change: -len(change.ids))[:_MOST_PARTS]
    rows = [
        [c.when, one_line(c.field, 40), c.old, c.new, f"{len(c.ids):,}", abbreviate(c.ids)]
        for c in commonest
    ]
    return without_empty_columns([["changed", "field", "from", "to", "rows", "ids"], *rows])


def _replicas(report: Report) -> Table:
    rows = [
        [
            str(each.replica),
            str(each.stage),
            f"{each.records:,}",
            f"{each.errors:,}",
            units.share(each.accuracy),
            units.duration(each.latency_s["p50"]),
            units.duration(each.latency_s["p99"]),
            units.share(each.utilization),
        ]
        for each in report.replicas
    ]
    header = ["replica", "stage", "records", "errors", "accuracy", "p50", "p99", "utilization"]
    return without_empty_columns([header, *rows])


def _models(report: Report) -> Table:
    rows = [
        [
            one_line(each.model, 60),
            f"{each.records:,}",
            f"{each.errors:,}",
            units.share(each.accuracy),
            *(units.duration(each.latency_s[name]) for name in ("p50", "p99")),
        ]
        for each in report.models
        if each.stage == report.models[-1].stage
    ]
    title = f"model, stage {report.models[-1].stage}"
    return without_empty_columns([[title, "records", "errors", "accuracy", "p50", "p99"], *rows])


def _window(forecast: Forecast) -> Table:
    rows = [
        ["Forecast", f"{forecast.records:,} records"],
        ["Time available", units.duration(forecast.deadline_s)],
        ["Median finish", units.duration(forecast.forecast_s["p50"])],
        ["95th-percentile finish", units.duration(forecast.forecast_s["p95"])],
        ["At peak speed (naive)", units.duration(forecast.naive_s)],
        ["Chance of finishing", units.share(forecast.chance)],
        ["Records left unfinished, on average", f"{forecast.expected_remainder:,.0f}"],
        ["Most records that fit", f"{forecast.most_records:,}"],
    ]
    rows += [[f"Time: {name}", units.duration(s)] for name, s in forecast.spent_s.items() if s]
    for offer, cost in forecast.cost.items():
        rows.append([f"Cost per batch, {offer}", units.number(cost.per_batch)])
        rows.append([f"Cost per 1,000 correct, {offer}", units.number(cost.per_1000_correct)])
    return rows


def _study(report: Report) -> Table:
    rows = [[name, *map(show, report.reuse.values())] for name, show in _STUDY_ROWS.items()]
    if all(mode.accuracy is None for mode in report.reuse.values()):
        rows = [[name.replace("correct ", ""), *row] for name, *row in rows if name != "Accuracy"]
    return [["", *report.reuse], *rows] if report.reuse else []
