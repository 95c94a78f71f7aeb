"""A search's result in the terminal, in Markdown and in HTML."""

import html
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_batchgpu import units
from pytest_batchgpu.report.html import write_page
from pytest_batchgpu.report.markdown import as_code, as_table, as_text
from pytest_batchgpu.report.plotly import Figure, bar_figure, bar_trace
from pytest_batchgpu.report.tables import Table, without_empty_columns
from pytest_batchgpu.report.terminal import aligned
from pytest_batchgpu.text import one_line
from pytest_batchgpu.tune.result import CandidateRow, SearchResult

_COLUMNS: dict[str, Callable[[CandidateRow], str]] = {
    "candidate": lambda r: one_line(r.name),
    "verdict": lambda r: r.verdict,
    "batch": lambda r: units.number(r.batch_size),
    "records/s": lambda r: (
        f"{units.number(r.records_per_s)} ± {units.number(float(f'{r.error:.2g}'))}"
        if r.error
        else "n/a"
    ),
    "gain": lambda r: f"{r.gain:.2f}" if r.gain else "n/a",
    "accuracy": lambda r: units.share(r.accuracy),
    "answers": lambda r: r.answers,
    "p99": lambda r: units.duration(r.p99_s),
    "limited by": lambda r: r.limited_by or "",
    "p95 finish": lambda r: units.duration(r.finish_s),
    "cost": lambda r: units.number(r.cost),
}
_COLOURS = {"pass": "pass", "fail": "fail", "changed": "other", "dropped": "soft"}


def terminal_lines(result: SearchResult) -> Iterator[str]:
    yield from aligned(_table(result))
    yield ""
    for row in result.candidates:
        for finding in row.findings:
            yield f"{one_line(row.name)}: " + finding.replace("\n", "\n  ")
    yield from result.notes
    if result.unproven:
        yield "Not proven:"
        yield from (f"  - {claim}" for claim in result.unproven)


def render_markdown(result: SearchResult) -> str:
    blocks = ["## batchgpu tune", as_text(result.reason), as_table(_table(result))]
    for row in filter(lambda row: row.findings, result.candidates):
        blocks += [f"### {as_text(row.name)}: {row.verdict}", as_code("\n".join(row.findings))]
    for title, lines in (("Notes", result.notes), ("Not proven", result.unproven)):
        if lines:
            blocks += [f"### {title}", "\n".join(f"- {as_text(line)}" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def write_html(path: Path, result: SearchResult) -> None:
    sections = {"speed": [_chart(result)]}
    tables = {"Candidates": _table(result)}
    write_page(path, "tune.html.j2", sections, result=result, tables=tables)


def _table(result: SearchResult) -> Table:
    rows = ([show(row) for show in _COLUMNS.values()] for row in result.candidates)
    return without_empty_columns([[*_COLUMNS], *rows])


def _chart(result: SearchResult) -> Figure:
    def label(row: CandidateRow) -> str:
        return html.escape(one_line(row.name), quote=False)  # Plotly reads some tags.

    timed = [row for row in result.candidates if row.records_per_s]
    traces = []
    for verdict, colour in _COLOURS.items():
        if rows := [row for row in timed if row.verdict == verdict]:
            bars = bar_trace(verdict, [*map(label, rows)], [row.records_per_s or 0 for row in rows])
            errors = {"array": [row.error for row in rows], "color": "var(--ink)"}
            traces.append(bars | {"marker": {"color": f"var(--{colour})"}, "error_x": errors})
    figure = bar_figure("Steady pace, with its standard error", traces, "", len(timed))
    figure["layout"]["xaxis"] = {"title": {"text": "records a second"}, "type": "linear"}
    figure["layout"]["yaxis"]["categoryarray"] = [*map(label, timed)]
    return figure
