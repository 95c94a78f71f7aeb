"""The closing summary, as plain lines."""

from collections.abc import Iterator
from pathlib import Path

from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.tables import Table, remarks, tables
from pytest_batchgpu.text import escape_controls


def summary_lines(report: Report, folder: Path) -> Iterator[str]:
    for table in tables(report).values():
        yield from aligned(table)
        yield ""
    yield from map(escape_controls, remarks(report))
    if report.verdict not in ("fail", "inconclusive"):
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
