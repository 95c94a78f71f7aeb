"""Runs a job's trials, each once, and keeps their evidence."""

from collections.abc import Callable, Mapping

from pytest_batchgpu.checks.trial_faults import faults_of, redo_limit
from pytest_batchgpu.crash import file_tracing
from pytest_batchgpu.crash.filing import Filing, Saved
from pytest_batchgpu.crash.schedule import PROBE, Schedule
from pytest_batchgpu.crash.subject import JobUnderTest
from pytest_batchgpu.crash.trial import Finished, TrialOptions, TrialRun
from pytest_batchgpu.crash.values import values_in
from pytest_batchgpu.evidence.trials import Ids, Resume, Trial
from pytest_batchgpu.routes.exchange import Reply
from pytest_batchgpu.routes.requests import prompt_parts
from pytest_batchgpu.workload.workload import Workload

RunTrial = Callable[[JobUnderTest, Schedule, TrialOptions], Finished]


class TrialCache:
    """The trials of one job, by their schedules.

    Each schedule runs once, so a search that asks again gets the same result. Every trial is added
    to ``evidence``.
    """

    def __init__(
        self, job: JobUnderTest, workload: Workload, run: RunTrial, on_trial: Callable[[int], None]
    ) -> None:
        self.job = job
        self.evidence = Resume(
            builtin_job=job.settings.job.command is None, batch_size=job.batch_size
        )
        self.exact = job.settings.job.trace
        """Whether the job's file operations are traced, if the machine allows that."""
        self._run = run
        self._on_trial = on_trial
        self._runs: dict[Schedule, Finished] = {}
        prompts = {r.id: "\n".join(prompt_parts(workload.request(r))) for r in job.records}
        self._filing = Filing(job.proxy.calls, prompts) if job.proxy else None

    def __contains__(self, schedule: Schedule) -> bool:
        return schedule in self._runs

    @property
    def live(self) -> TrialRun:
        return next(iter(self._runs.values())).run

    @property
    def has_failed(self) -> bool:
        return any(map(self.fails, self._runs))

    def result(self, schedule: Schedule, *, follow: bool = False) -> Finished:
        """Run a schedule, unless it has run. So a search sees no flakiness."""
        if schedule not in self._runs:
            self._on_trial(len(self._runs))
            follows = follow or any(stop.moment == "between" for stop in schedule)
            if follows and self.exact:
                self.exact = file_tracing.can_trace()
            is_live = not self._runs or self.job.proxy is None
            options = TrialOptions(live=is_live, exact=self.exact if follows else None)
            trial, run = self._runs[schedule] = self._run(self.job, schedule, options)
            self.evidence.trials.append(trial)
            self._trace_answers(trial, run)
        return self._runs[schedule]

    def forget(self, schedule: Schedule) -> None:
        self.evidence.trials.remove(self._runs.pop(schedule).trial)

    def fails(self, schedule: Schedule, *, follow: bool = False) -> bool:
        trial, _ = self.result(schedule, follow=follow)
        limit = redo_limit(self.evidence, self.job.settings.job.max_redone)
        return bool(faults_of(trial, limit, first=trial is self.evidence.trials[0]))

    def probe(self, has_time: Callable[[], bool]) -> None:
        """Make sure that a misfiled answer would be seen, and look at the trials so far again."""
        if not (filing := self._filing) or self.evidence.builtin_job:
            return
        self.evidence.traced = filing.is_traced_by_its_text(_values(self.live))
        if self.evidence.traced or self.fails(()):
            return
        probes: list[Finished] = []

        def replay(instead: Mapping[str, Reply]) -> Saved | None:
            if not has_time():
                return None
            probes.append(self._run(self.job, PROBE, TrialOptions(live=False, instead=instead)))
            return _values(probes[-1].run)

        misfiled = filing.probe(_values(self.result(()).run), replay, self.job.settings.seed)
        self.evidence.traced = bool(filing.columns or misfiled)
        for trial, run in self._runs.values():
            self._trace_answers(trial, run)
        if misfiled:
            self._runs[PROBE] = probes[-1]
            trial = probes[-1].trial
            trial.misfiled = Ids.of(misfiled)
            self.evidence.trials.append(trial)

    def _trace_answers(self, trial: Trial, run: TrialRun) -> None:
        if self._filing:
            saved = _values(run)
            misfiled = self._filing.misfiled(saved)
            trial.misfiled = Ids.of(misfiled)
            trial.answers_matched = self._filing.matched(saved, misfiled)
        if self.evidence.traced is None:  # A probe may yet decide otherwise.
            self.evidence.traced = trial.answers_matched > 0


def _values(run: TrialRun) -> Saved:
    return {id_: values_in(row) for id_, row in run.saved.items()}
