"""The report's charts, as Plotly figures. Colours are named here and chosen by the style sheet."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence

from pytest_batchgpu import checks
from pytest_batchgpu.evidence.baseline import TrendPoint
from pytest_batchgpu.evidence.forecast import Forecast
from pytest_batchgpu.evidence.run import Stage
from pytest_batchgpu.evidence.samples import Sample
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.trials import Resume
from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.plotly import Figure, bar_figure, bar_trace, line_trace, plain_figure

MAX_POINTS = 1200
_MAX_TRIALS = 24
_PHASES = {
    "loading": "var(--c4)",
    "warming": "var(--c2)",
    "computing": "var(--c3)",
    "scoring": "var(--c1)",
    "recovering": "var(--c5)",
}


def by_batch_size(report: Report) -> Iterator[Figure]:
    stages = [stage for stage in report.stages if stage.finished]
    if not stages:
        return
    x = [f"{stage.batch_size}<br>stage {stage.stage}" for stage in stages]
    speeds = [line_trace("answered", x, [stage.records_per_s for stage in stages], ".4g", "/s")]
    if scored := [stage for stage in stages if stage.accuracy_interval]:
        speeds.append(
            line_trace("correct", x, [stage.correct_per_s for stage in stages], ".4g", "/s")
        )
    yield plain_figure("Throughput", speeds, "batch size", "records a second")
    if scored:
        y = [(stage.correct or 0) / stage.records for stage in scored]
        bounds = [stage.accuracy_interval or (0, 0) for stage in scored]
        trace = line_trace("accuracy", x, y, ".1%")
        trace["customdata"] = bounds
        trace["hovertemplate"] = "%{y:.1%} (%{customdata[0]:.1%} to %{customdata[1]:.1%})"
        trace["error_y"] = {
            "array": [high - value for value, (_, high) in zip(y, bounds, strict=True)],
            "arrayminus": [value - low for value, (low, _) in zip(y, bounds, strict=True)],
        }
        figure = plain_figure("Accuracy, with 95% intervals", [trace], "batch size", "")
        figure["layout"]["yaxis"]["tickformat"] = ".0%"
        if floor := next(
            (gate.limit for gate in report.verdicts if gate.name == checks.accuracy.name), None
        ):
            figure["data"].append(
                line_trace("floor", x, [floor] * len(x), ".1%")
                | {"mode": "lines", "line": {"dash": "dash"}}
            )
        yield figure
    tails = [
        line_trace(name, x, [s.latency_s[name] for s in stages], ".4g", " s")
        for name in ("p50", "p95", "p99")
    ]
    yield plain_figure("Latency", tails, "batch size", "seconds")


def over_time(
    samples: Sequence[Sample], stages: Sequence[Stage] = (), prefix: str = ""
) -> Iterator[Figure]:
    """Draw thinned ``samples``, and label the steps of ``stages``."""
    t = [sample.t for sample in samples]

    def lines(
        scale: float, unit: str, **series: list[float | None] | list[int | None]
    ) -> list[Figure]:
        return [
            line_trace(name.replace("_", " "), t, [v and v * scale for v in values], ".4g", unit)
            | {"mode": "lines"}
            for name, values in series.items()
            if any(value is not None for value in values)
        ]

    charts = {
        ("GPU", "%"): lines(
            100,
            "%",
            utilization=[s.utilization for s in samples],
            KV_cache=[s.kv_cache for s in samples],
        ),
        ("Memory", "GiB"): lines(
            2**-30, " GiB", VRAM=[s.vram_bytes for s in samples], RAM=[s.ram_bytes for s in samples]
        ),
        ("Records in the engine", "records"): lines(
            1, "", running=[s.running for s in samples], waiting=[s.waiting for s in samples]
        ),
    }
    for (title, unit), traces in charts.items():
        if traces:
            figure = plain_figure(prefix + title, traces, "seconds", unit)
            _shade_phases(figure, samples)
            _label_steps(figure, stages)
            figure["wide"] = True
            figure["layout"]["height"] = 220
            yield figure


def study(report: Report, steps: Sequence[Step], samples: Sequence[Sample]) -> Iterator[Figure]:
    modes = list(report.reuse)
    loading = [
        m.cold_start_per_question_s * len(s.ids)
        for m, s in zip(report.reuse.values(), steps, strict=True)
    ]
    rest = [
        mode.wall_clock_s - load for mode, load in zip(report.reuse.values(), loading, strict=True)
    ]
    yield bar_figure(
        "Wall-clock time",
        [bar_trace("starting engines", modes, loading), bar_trace("the rest", modes, rest)],
        "seconds",
    )
    longest = max(step.elapsed_s for step in steps)
    for step in steps:
        inside = [s for s in samples if 0 <= s.t - step.started_s <= step.elapsed_s]
        for figure in itertools.islice(over_time(inside, prefix=f"{step.name.title()}: "), 1):
            figure["layout"]["xaxis"]["range"] = [step.started_s, step.started_s + longest]
            yield figure


def stops(resume: Resume) -> Figure:
    """One row for each schedule: when the job ran, and where it was stopped."""
    trials = resume.trials[:_MAX_TRIALS]
    names = [f"{n}. {'live' if trial.live else 'replay'}" for n, trial in enumerate(trials, 1)]
    running = bar_trace("job", names, [trial.elapsed_s for trial in trials])
    running |= {
        "hovertext": [trial.schedule for trial in trials],
        "hovertemplate": "%{hovertext}: %{x:.3g} s",
    }
    marks = [
        (name, stop) for name, trial in zip(names, trials, strict=True) for stop in trial.stops
    ]
    stopped = {
        "name": "stop",
        "mode": "markers",
        "marker": {"symbol": "x", "size": 10},
        "x": [stop.at_s for _, stop in marks],
        "y": [name for name, _ in marks],
        "hovertext": [f"{s.stop}: {s.finished} finished, {s.redone} redone" for _, s in marks],
        "hovertemplate": "%{hovertext}",
    }
    return bar_figure("Stops and restarts", [running, stopped], "seconds", rows=len(trials))


def window_bar(forecast: Forecast) -> Figure:
    scale, unit = (3600, "hours") if forecast.length_s > 7200 else (60, "minutes")
    parts = [
        bar_trace(name, ["average night"], [s / scale])
        for name, s in forecast.spent_s.items()
        if 0 < s < math.inf
    ]
    ends = {"95th percentile": forecast.forecast_s["p95"], "at peak speed": forecast.naive_s}
    finish = bar_trace("finish", list(ends), [seconds / scale for seconds in ends.values()])
    figure = bar_figure(
        "Where the time goes",
        [*parts, finish | {"marker": {"color": "var(--soft)"}, "showlegend": False}],
        unit,
        rows=4,
    )
    end = forecast.deadline_s / scale
    figure["layout"]["shapes"] = [
        {
            "type": "line",
            "x0": end,
            "x1": end,
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "line": {"color": "var(--fail)", "dash": "dash"},
        }
    ]
    figure["layout"]["annotations"] = [
        {
            "x": end,
            "y": 0,
            "yref": "paper",
            "text": "deadline ",
            "showarrow": False,
            "xanchor": "right",
            "yanchor": "bottom",
        }
    ]
    return figure


def trend(points: Sequence[TrendPoint], *, has_gold: bool) -> Iterator[Figure]:
    x = [f"{n}. {html.escape(point.date)}" for n, point in enumerate(points, 1)]
    accuracy = plain_figure(
        "Accuracy by run", [line_trace("accuracy", x, [p.accuracy for p in points], ".1%")], "", ""
    )
    accuracy["layout"]["yaxis"]["tickformat"] = ".0%"
    if has_gold:
        yield accuracy
    speed = line_trace("answered", x, [point.records_per_s for point in points], ".4g", "/s")
    yield plain_figure("Throughput by run", [speed], "", "records a second")
    yield plain_figure(
        "Latency by run",
        [line_trace("p99", x, [p.p99_s for p in points], ".4g", " s")],
        "",
        "seconds",
    )


def _shade_phases(figure: Figure, samples: Sequence[Sample]) -> None:
    shapes: list[Figure] = []
    start = samples[0].t
    for phase, group in itertools.groupby(samples, lambda sample: sample.phase):
        *_, last = group
        if phase in _PHASES:
            shapes.append(
                {
                    "type": "rect", "x0": start, "x1": last.t, "y0": 0, "y1": 1, "yref": "paper",
                    "fillcolor": _PHASES[phase], "opacity": 0.18, "line": {"width": 0},
                    "layer": "below", "name": phase,
                    "showlegend": all(shape["name"] != phase for shape in shapes),
                }
            )  # fmt: skip
        start = last.t
    figure["layout"]["shapes"] = shapes


def _label_steps(figure: Figure, stages: Sequence[Stage]) -> None:
    """Mark where each step starts, with its name upright beside the mark."""
    starts = [(s.started_s, f"{stage.number} {s.name}") for stage in stages for s in stage.steps]
    figure["layout"]["shapes"] += [
        {
            "type": "line", "x0": start, "x1": start, "y0": 0, "y1": 1, "yref": "paper",
            "line": {"color": "var(--soft)", "width": 1, "dash": "dot"},
        }
        for start, _ in starts
    ]  # fmt: skip
    figure["layout"]["annotations"] = [
        {
            "text": name, "x": start, "y": 1, "yref": "paper", "showarrow": False,
            "textangle": -90, "xanchor": "left", "yanchor": "top", "font": {"size": 10},
        }
        for start, name in starts
    ]  # fmt: skip
