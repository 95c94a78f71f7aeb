"""batchgpu report"""

from collections.abc import Sequence
from pathlib import Path

from pytest_batchgpu import checks
from pytest_batchgpu.checks.conclusion import judge_again
from pytest_batchgpu.checks.table import installed_gates, refuse_unchecked_limits
from pytest_batchgpu.errors import InputError, SaveError
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.upgrade import keep_first_verdicts, read_first_verdicts
from pytest_batchgpu.report.document import build_report
from pytest_batchgpu.report.files import withdraw_reports, write_baseline, write_reports
from pytest_batchgpu.report.terminal import summary_lines, verdict_line
from pytest_batchgpu.settings.sources import in_ci, override
from pytest_batchgpu.stages.extensions import check_extensions, share_the_budget
from pytest_batchgpu.stages.prepare import (
    attach_baseline,
    attach_real_input,
)
from pytest_batchgpu.workload.workload import load_workload

_LIMITS = (
    "gates.",
    "window.",
    "job.max_redone",
    "study.container_start",
    "baseline",
    "allow_partial",
)


def main(*, folder: Path, assignments: Sequence[str]) -> int:
    """Judge a saved run again. Its evidence is not changed, so --set lasts for one call."""
    run = read_run(folder)
    session = read_session(folder)
    # Never overwrite baseline.json: the user may have committed it.
    if not (folder / "baseline.json").exists():
        write_baseline(folder, run, session)
    standing = read_first_verdicts(folder, run)
    keep_first_verdicts(folder, standing)
    before = judge_again(run, session, folder) if standing and assignments else []
    _apply(run, assignments)
    if before:  # Only the verdicts that the new limits touch are given by today's rules.
        untouched = {each.label for each in judge_again(run, session, folder) if each in before}
        standing = [each for each in standing if each.label in untouched]
    for name in sorted(run.settings.extensions.keys() & run.outside_tests.keys()):
        if name not in installed_gates(run.settings):
            run.notes.append(f"The gate {name} is not installed here, so its saved verdicts stand.")
    report = build_report(run, session, judge_again(run, session, folder, standing), assignments)
    try:
        write_reports(folder, run, report)
    except SaveError as error:  # The earlier reports must not stand beside a new verdict.
        run.failure = str(error)
        withdraw_reports(folder, build_report(run, session, report.verdicts))
        raise
    for verdict in report.verdicts:
        if verdict.failed or verdict.name == checks.window.name:
            print(f"{verdict.verdict.upper()} {verdict.label}")
            print(verdict.message, end="\n\n")
    print(*summary_lines(report, folder), verdict_line(report), sep="\n")
    return 0 if report.is_acceptable(run.settings, in_ci=in_ci()) else 1


def _apply(run: Run, assignments: Sequence[str]) -> None:
    """Change the run's limits, and read whatever the new ones need."""
    before = run.settings
    run.settings = override(run.settings, assignments)
    for key in (assignment.partition("=")[0].strip() for assignment in assignments):
        table, name, *_ = *key.split("."), ""
        if table == "extensions" and name:
            check_extensions(run.settings, [name])
        sets_a_gate = table == "extensions" and name in installed_gates(run.settings)
        if not (sets_a_gate or key.startswith(_LIMITS)):
            raise InputError(
                f"{key} changes what is measured, which takes a new run. Set limits only."
            )
    if assignments:
        refuse_unchecked_limits(run)
    share_the_budget(run)
    if run.settings.baseline and run.settings.baseline != before.baseline:
        attach_baseline(run, Path(run.settings.baseline))
    real_input = run.settings.window and run.settings.window.input
    if real_input and real_input != (before.window and before.window.input):
        rehearsed = run.real_input
        attach_real_input(run, run.settings, load_workload(run.settings).prompter)
        if run.real_input and run.real_input != rehearsed:
            run.real_input.rehearsed = False
