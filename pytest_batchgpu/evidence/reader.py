"""Opens a saved run."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.baseline import Baseline
from pytest_batchgpu.evidence.probe import PROBE_SUFFIX, Probe
from pytest_batchgpu.evidence.records import read_json_lines
from pytest_batchgpu.evidence.run import FORMAT, Run
from pytest_batchgpu.evidence.samples import Sample
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.steps import Outcome
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.evidence.upgrade import upgrade_baseline, upgrade_run, upgrade_session
from pytest_batchgpu.files.lines import read_text
from pytest_batchgpu.files.nested import decode

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def read_run(folder: Path) -> Run:
    if not (folder / "run.json").is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no run.json. Name a folder that a run wrote,"
            " such as .batchgpu/latest."
        )
    run = _document(folder / "run.json", Run)
    steps = {(stage.number, step.name): step for stage in run.stages for step in stage.steps}
    for outcome in read_json_lines(folder / "records.jsonl", Outcome):
        if step := steps.get((outcome.stage, outcome.step)):
            step.outcomes.append(outcome)
    upgrade_run(run)
    return run


def read_session(folder: Path) -> SessionRecord:
    session = _document(folder / "run.json", SessionRecord)
    upgrade_session(session)
    return session


def read_baseline(path: Path) -> Baseline:
    """From a whole run folder, or from just the baseline.json of one."""
    if (path / "run.json").is_file() and (path / "records.jsonl").is_file():
        baseline = baseline_of(read_run(path), narrowed=read_session(path).narrowed)
    elif path.is_file() or (path / "baseline.json").is_file():
        baseline = _document(path if path.is_file() else path / "baseline.json", Baseline)
        upgrade_baseline(baseline)
    else:
        absent = "" if path.exists() else ": it does not exist"
        raise InputError(
            f"{path} is not a baseline{absent}. Name a run's folder, or the baseline.json from one."
        )
    # A link such as .batchgpu/latest is about to lead to the new run.
    baseline.name = str(path.parent / path.readlink() if path.is_symlink() else path)
    return baseline


def read_probe(baseline: Baseline) -> Probe | None:
    """Return a baseline's probe: from its run folder, or from the file beside it."""
    path = Path(baseline.name)
    beside = (path if path.is_file() else path / "baseline.json").with_suffix(PROBE_SUFFIX)
    if baseline.probe and (path / "run.json").is_file():
        probe = _document(path / "run.json", Run).probe
    else:
        probe = _document(beside, Probe) if baseline.probe and beside.is_file() else None
    if probe and probe.hash != baseline.probe:
        raise InputError(
            f"{beside} is from another run than {path}. Copy both files from one run's folder."
        )
    return probe


def read_samples(folder: Path) -> Iterator[Sample]:
    file = folder / "samples.jsonl"
    return read_json_lines(file, Sample) if file.exists() else iter(())


def _document(file: Path, kind: type[T]) -> T:
    text = read_text(file, limit=2**30)
    try:
        version = decode(text, type=_Versioned).format
        if version != FORMAT:
            raise InputError(
                f"{file} has format {version}, and this version reads format {FORMAT}."
                " Upgrade pytest-batchgpu."
            )
        return decode(text, type=kind)
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}. Restore it, or run again.") from None
