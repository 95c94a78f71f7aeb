"""The closing summary, as plain lines."""

from collections.abc import Iterator
from pathlib import Path

from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.tables import CHANGED_LABELS, Table, remarks, tables
from pytest_batchgpu.text import escape_controls


def summary_lines(report: Report, folder: Path) -> Iterator[str]:
    has_failed = report.verdict in ("fail", "inconclusive")
    for title, table in tables(report).items():
        if has_failed or title != CHANGED_LABELS:  # A pass puts no answer into a CI log.
            yield from aligned(table)
            yield ""
    yield from map(escape_controls, remarks(report))
    if not has_failed:
        yield "Not proven:"
        yield from (escape_controls(f"  - {claim}") for claim in report.unproven)
    if (folder / "report.html").is_file():
        yield escape_controls(f"Report: {folder / 'report.html'}")


def verdict_line(report: Report) -> str:
    demo = " (demo)" if report.demo and report.verdict != "demo" else ""
    return escape_controls(f"batchgpu: {report.verdict.upper()}{demo}. {report.reason}")


def aligned(table: Table) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        yield escape_controls("  ".join([first.ljust(widths[0]), *cells]))
