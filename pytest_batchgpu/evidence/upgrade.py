"""Brings what an earlier version saved up to date. The reader applies each upgrade once.

A field that can simply be absent needs no rule here: it has a default.
"""

import contextlib
from pathlib import Path

import msgspec

from pytest_batchgpu.evidence.baseline import Baseline
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.session import SessionRecord, skip_notice
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.trials import Resume
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.files.durable import write_atomically

_GATES_SINCE = {"origin": 1, "fidelity": 2, "answers": 5}
"""The first ``evidence_version`` that has each gate's evidence."""
FIRST_REPORT = "report.first.json"
_GATHERS_SINCE = 5


def upgrade_run(run: Run) -> None:
    """Call this once the run has its outcomes."""
    run.predates = [gate for gate, since in _GATES_SINCE.items() if run.evidence_version < since]
    if run.evidence_version < 4:  # It could list no aliases, so a model may have any name.
        run.is_a_deployment = True
    if run.evidence_version < 6 and run.settings.scoring.schema:  # It only checked the answers.
        run.settings = run.settings.without_sending_the_schema()
    if run.baseline:
        upgrade_baseline(run.baseline)
    for stage in run.stages:
        if stage.resume:
            _upgrade_resume(stage.resume)
        for step in stage.steps:
            if step.kind.repeats_records:
                _restore_laps(step)


def upgrade_session(session: SessionRecord) -> None:
    """Version 0.1.0 shows that a gate was skipped only in its verdict."""
    session.skipped = session.skipped or [
        verdict.label
        for verdict in session.outside_verdicts
        if skip_notice(verdict.name) in verdict.unproven
    ]


def upgrade_baseline(baseline: Baseline) -> None:
    if baseline.has_gold is None:  # Version 0.1.0, in which exact was the default without gold.
        baseline.has_gold = not str(baseline.fingerprint.scorer).startswith("exact ")
    for stage in baseline.stages:
        if stage.good_by_first_rules is None:  # Version 0.2.0 saved it only where it differed.
            stage.good_by_first_rules = stage.good


def _upgrade_resume(resume: Resume) -> None:
    if resume.traced is None:
        resume.traced = any(trial.answers_matched for trial in resume.trials[:1])
    for trial in resume.trials:
        redone = sum(stop.redone for stop in trial.stops)
        for stop in trial.stops:
            if stop.kept is None:  # Before 0.3.0. The sum can count a record several times.
                stop.kept = max(0, stop.finished - redone)


def _restore_laps(step: Step) -> None:
    """Version 0.1.0 has the lap only in the id, as in ``17#2``."""
    ids = set(step.ids)
    for outcome in step.outcomes:
        record, _, lap = outcome.id.rpartition("#")
        if outcome.lap is None and record in ids and lap.isdecimal():
            outcome.lap = int(lap)


class _Report(msgspec.Struct):
    gates: list[Verdict]
    overrides: list[str] = []


def read_first_verdicts(folder: Path, run: Run) -> list[Verdict]:
    """Return the verdicts that an earlier version gave its run, which still stand.

    Its stages could not gather what today's rules would ask for. There are none for a newer run, or
    if the report is gone or was made with other limits.
    """
    if run.evidence_version >= _GATHERS_SINCE:
        return []
    for name in (FIRST_REPORT, "report.json"):
        with contextlib.suppress(OSError, ValueError):
            report = msgspec.json.decode((folder / name).read_bytes(), type=_Report)
            return [] if report.overrides else report.gates
    return []


def keep_first_verdicts(folder: Path, verdicts: list[Verdict]) -> None:
    """Call this before report.json is written again."""
    if verdicts and not (folder / FIRST_REPORT).exists():
        write_atomically(folder / FIRST_REPORT, msgspec.json.encode(_Report(verdicts)))
