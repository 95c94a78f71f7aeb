"""report.html: one file that needs no network."""

import functools
import importlib.resources
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec

from pytest_batchgpu import checks, units
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP, BAD_RECORDS
from pytest_batchgpu.evidence.reader import read_samples
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.samples import Thinned
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.files.durable import replacing
from pytest_batchgpu.report import charts
from pytest_batchgpu.report.changes import changed_answers, most_changed_answers, some_answers
from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.plotly import Figure
from pytest_batchgpu.report.tables import remarks, tables
from pytest_batchgpu.text import escape_controls

_PAGE = importlib.resources.files("pytest_batchgpu.report") / "page"
_PLOTLY = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
_PIECE_CHARS = 2**16


class _Bound(NamedTuple):
    what: str
    most: str
    note: str
    is_within_margin: bool = False


def write_html(folder: Path, run: Run, report: Report) -> None:
    thinned = Thinned(2 * charts.MAX_POINTS)
    for sample in read_samples(folder):
        thinned.add(sample)
    samples = thinned.kept
    last = StageEvidence(run, run.through)
    study_steps = [last.step(name) for name in report.reuse]
    history = baseline_of(run).trend
    sections = {
        "window": [charts.window_bar(report.window)] if report.window else [],
        "batch": list(charts.by_batch_size(report)),
        "time": list(charts.over_time(samples, run.stages)),
        "study": list(charts.study(report, study_steps, samples)) if study_steps else [],
        "resume": [charts.stops(resume) for resume in report.resume.values() if resume.trials],
        "trend": list(charts.trend(history, has_gold=run.has_gold)) if len(history) > 1 else [],
    }
    changes, changed = changed_answers(run, folder)
    write_page(
        folder / "report.html",
        "report.html.j2",
        sections,
        report=report,
        run=run,
        bounds=list(_bounds_of(report, run)),
        checks=checks,
        gate_names=list(dict.fromkeys(gate.name for gate in report.verdicts)),
        tables=tables(report),
        remarks=remarks(report),
        fingerprint=msgspec.structs.asdict(report.fingerprint),
        examples=some_answers(run, folder),
        changes=changes,
        changed=changed,
        most_changed=most_changed_answers(run, folder),
    )


def _bounds_of(report: Report, run: Run) -> Iterator[_Bound]:
    for margin, what, spell, needs in [
        (ACCURACY_DROP, "Drop in accuracy", units.points, "gold answers, and two batch sizes"),
        (BAD_RECORDS, "Swapped, corrupt or looping records", units.at_most, "two batch sizes"),
    ]:
        size = margin.size_in(run.settings.limits)
        if (bound := getattr(report.bounds, margin.name)) is None:
            yield _Bound(what, "not measured", f"It needs {needs}.")
        else:
            note = f"At 95% confidence. The aim is {spell(size)}."
            yield _Bound(what, f"at most {spell(bound)}", note, bound <= size)


def write_page(
    path: Path, template: str, sections: Mapping[str, list[Figure]], **values: object
) -> None:
    """Write a page in pieces. Held whole, its chart library would be a third of a run's memory."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_batchgpu.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["escape_controls"] = lambda text: escape_controls(text.replace("\t", "    "))
    with _PLOTLY.open(encoding="utf-8") as plotly, replacing(path) as file:
        pieces = pages.get_template(template).generate(
            **values,
            sections=sections,
            # With "<" escaped, nothing in the data can end its script element.
            figures=msgspec.json.encode(sections).decode().replace("<", "\\u003c"),
            style=(_PAGE / "report.css").read_text("utf-8"),
            plotly=iter(functools.partial(plotly.read, _PIECE_CHARS), ""),
            script=(_PAGE / "report.js").read_text("utf-8"),
        )
        file.writelines(piece.encode(errors="replace") for piece in pieces)
