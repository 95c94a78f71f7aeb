"""What is wrong with one crash trial. The search and the resume gate both go by this."""

from pytest_batchgpu import units
from pytest_batchgpu.evidence.trials import Resume, StopEvidence, Trial
from pytest_batchgpu.text import abbreviate

BUILTIN_JOB_BATCHES_REDONE = 2
_LATE = 0.8


def redo_limit(evidence: Resume, max_redone: int | None) -> int | None:
    if max_redone is None and evidence.builtin_job:
        return BUILTIN_JOB_BATCHES_REDONE * evidence.batch_size
    return max_redone


def faults_of(trial: Trial, max_redone: int | None, *, first: bool = False) -> list[str]:
    """List what is wrong with a trial. The ``first`` also has to show that work was kept."""
    faults = [trial.failure] if trial.failure else []
    for ids, what in [
        (trial.missing, "missing"),
        (trial.vanished, "in the output at a stop, and vanished later"),
        (trial.duplicated, "duplicated"),
        (trial.unexpected, "unexpected"),
        (trial.failed, "failed, or saved without an answer"),
        (trial.invented, "saved with an answer, though the engine was never called for it"),
        (trial.misfiled, "filed with another id's answer"),
    ]:
        if ids.count:
            more = " and more" if ids.count > 5 else ""
            faults.append(
                f"{units.count(ids.count, 'record')} {what}: id {abbreviate(ids.first[:5])}{more}."
            )
    if trial.torn:
        faults.append(f"{units.count(trial.torn, 'torn line')} left in the output.")
    if first and trial.schedule == "none" and not faults:
        faults.append("It is right with no stop, but that tests no resuming. Unset job.schedule.")
    elif first and not trial.stops and not trial.failure:
        faults.append(
            "No stop landed before the job ended, so nothing was tested. Check that it sends its"
            " requests to {url}, or that {output} grows as it works, and raise job.records."
        )
    for stop in trial.stops:
        late = stop.restarted_s is not None and stop.finished >= trial.records / 2
        if _lost_all(stop, trial):
            faults.append(
                f"It lost all that it had saved: {stop.finished:,} of {trial.records:,} records"
                " were done at the kill, and it did them all again. Write to a new file, and"
                " rename that over the old one."
            )
        elif first and late and stop.redone >= stop.finished:
            faults.append(
                "It kept no finished work:"
                f" {stop.finished:,} of {trial.records:,} records were done"
                " at the stop, and it did them all again, so it has not resumed. If it only saves"
                " at longer intervals, raise job.records."
            )
        elif max_redone is not None and stop.redone > max_redone:
            faults.append(
                f"After {stop.stop} it redid {stop.redone:,} records, above the limit of"
                f" {max_redone:,} for one stop (job.max_redone)."
            )
    return faults


def _lost_all(stop: StopEvidence, trial: Trial) -> bool:
    """Whether a late kill cost the job every record, though it had saved some."""
    return stop.had_saved and stop.kept == 0 and stop.finished >= _LATE * trial.records
