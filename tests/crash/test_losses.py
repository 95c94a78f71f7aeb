"""When a kill has cost a job all that it had saved."""

import pytest

from pytest_batchgpu.checks.trial_faults import faults_of
from pytest_batchgpu.crash.progress import TrialProgress
from pytest_batchgpu.evidence.trials import StopEvidence, Trial

RECORDS, ANSWERED = 60, 57


def trial_of_a_job_that_resumes_from(saved):
    """It is killed twice, each time with 57 answers received and ``saved`` of them on disk."""
    progress = TrialProgress(RECORDS)

    def work(first, last):
        progress.arm(None)
        for record in map(str, range(first, last)):
            progress.begin(record)
            progress.end(record)

    stops = [StopEvidence(stop="kill", at_s=1, had_saved=True) for _ in range(2)]
    for first, stop in zip((0, saved), stops, strict=True):
        work(first, ANSWERED)
        progress.charge_to(stop)
    work(saved, RECORDS)
    counts = {"records": RECORDS, "calls": 0, "repeated_calls": 0}
    return Trial(schedule="", live=False, elapsed_s=2, stops=stops, failure=None, **counts)


@pytest.mark.parametrize(("saved", "lost_all"), [(25, False), (1, False), (0, True)])
def test_a_loss_is_judged_by_the_records_that_were_kept(saved, lost_all):
    trial = trial_of_a_job_that_resumes_from(saved)
    assert sum(stop.redone for stop in trial.stops) >= ANSWERED, "the repeats alone would blame it"
    assert any("lost all" in fault for fault in faults_of(trial, None)) == lost_all
