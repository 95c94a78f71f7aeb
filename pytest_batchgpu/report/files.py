"""Writes a judged run's reports into its folder."""

import contextlib
import os
from pathlib import Path

import msgspec

from pytest_batchgpu.errors import SaveError, saving
from pytest_batchgpu.evidence.probe import PROBE_SUFFIX
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.files.durable import write_atomically
from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.markdown import render_markdown


def write_report_json(folder: Path, report: Report) -> None:
    write_atomically(folder / "report.json", _pretty(report))


def write_baseline(folder: Path, run: Run, session: SessionRecord) -> None:
    write_atomically(folder / "baseline.json", _pretty(baseline_of(run, narrowed=session.narrowed)))
    if run.probe:
        write_atomically(folder / f"baseline{PROBE_SUFFIX}", msgspec.json.encode(run.probe) + b"\n")


def write_reports(folder: Path, run: Run, report: Report) -> None:
    """Write all the reports, or raise SaveError. The caller must then ``withdraw_reports``."""
    from pytest_batchgpu.report.html import write_html  # Not needed until the run has ended.

    write_html(folder, run, report)
    write_atomically(folder / "summary.md", render_markdown(report))
    write_report_json(folder, report)  # After the others, so that a pass means that they exist.
    _add_to_the_ci_page(report)


def withdraw_reports(folder: Path, failure: Report) -> None:
    """Leave no report that says anything but ``failure``, and write those that fit."""
    for name in ("report.html", "summary.md", "report.json"):
        with contextlib.suppress(OSError):
            (folder / name).unlink()
    with contextlib.suppress(SaveError):
        write_report_json(folder, failure)
        write_atomically(folder / "summary.md", render_markdown(failure))
    with contextlib.suppress(SaveError):
        _add_to_the_ci_page(failure)


def _add_to_the_ci_page(report: Report) -> None:
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        with saving(page), Path(page).open("a", encoding="utf-8") as file:
            file.write(render_markdown(report))


def _pretty(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"
