"""Decides which schedules a job goes through, and in which order."""

import math
import time
from collections.abc import Iterator

from pytest_batchgpu.crash.operations import kills_in, vaguer
from pytest_batchgpu.crash.schedule import KINDS, PROBE, SIGNALS, Schedule, Stop, parse_schedule
from pytest_batchgpu.crash.trial_cache import TrialCache
from pytest_batchgpu.evidence.trials import Gaps

FULL_SEARCH = 10
"""With fewer schedules than this, some faults are left out, and so are the file operations."""
DEFAULT_SCHEDULES = 15
SCHEDULES_OF_THE_BUILTIN_JOB = 5
MAX_SHRINK_TRIALS = 12


class Campaign:
    """The search for a schedule of stops that breaks a job.

    It starts with one late kill against the real engine. If the job survives, it replays that
    trial's answers: with no stop, with kills between the job's file operations, and under fixed and
    drawn schedules. The first schedule that fails is shrunk.
    """

    def __init__(self, trials: TrialCache) -> None:
        self._trials = trials
        self._evidence = trials.evidence
        self._job = trials.job.settings.job
        self._seed = trials.job.settings.seed
        self._records = len(trials.job.records)
        self._replayed = trials.job.proxy is not None
        self._torn = self._job.torn_line or self._evidence.builtin_job
        self._count = self._number_of_schedules()
        self._deadline = math.inf
        # The first stop is late, so that a job that checkpoints has done so. Without the proxy we
        # see progress only in the output, which lags, so the stop has to come earlier.
        nth = math.ceil(self._records * (0.9 if self._replayed else 0.6))
        self._late_kill = Stop("kill", "after", max(1, min(nth, self._records - 1)), self._torn)

    def run(self) -> None:
        trials = self._trials
        if self._job.schedule:
            schedule = parse_schedule(self._job.schedule)
            if not trials.fails((self._late_kill,) if schedule == PROBE else schedule):
                trials.probe(self._has_time)
            return
        first = (self._late_kill,)
        broken = trials.fails(first)
        self._deadline = time.monotonic() + self._job.time_budget
        is_full = self._replayed and self._count >= FULL_SEARCH and not broken
        if (broken or self._replayed) and self._fails_with_no_stop(follow=is_full):
            return
        if broken:
            self._shrink(first)
            return
        trials.probe(self._has_time)
        if is_full and not trials.has_failed:
            self._kill_between_file_operations()
        if not trials.has_failed and (failing := self._first_to_fail()):
            self._shrink(failing)

    def _number_of_schedules(self) -> int:
        if self._job.schedules is not None:
            return self._job.schedules
        if not self._replayed:  # Every schedule would cost GPU time.
            return 0
        return SCHEDULES_OF_THE_BUILTIN_JOB if self._evidence.builtin_job else DEFAULT_SCHEDULES

    def _has_time(self) -> bool:
        self._evidence.out_of_time = time.monotonic() > self._deadline
        return not self._evidence.out_of_time

    def _fails_with_no_stop(self, *, follow: bool) -> bool:
        trials = self._trials
        fails = trials.fails((), follow=follow)
        trial, run = trials.result(())
        if follow and trials.exact and (trial.failure or not run.gaps):
            # Tracing may have broken the job, or missed work in a container. Watch its files.
            trials.exact = False
            trials.forget(())
            return trials.fails((), follow=True)
        return fails

    def _kill_between_file_operations(self) -> None:
        """First those of a fresh start, and then those that only a resumed job makes."""
        trials = self._trials
        self._evidence.gaps = gaps = Gaps(exact=trials.exact)
        fresh = kills_in(trials.result(()).run.gaps)
        self._kill_at(fresh, (), gaps)
        resume = (self._late_kill._replace(n=max(1, self._late_kill.n - 1)),)
        if trials.has_failed or not self._has_time() or trials.fails(resume, follow=True):
            return
        known = {stop.between for stop in fresh}
        new = [s for s in kills_in(trials.result(resume).run.gaps) if s.between not in known]
        self._kill_at([stop for stop in new if stop.between[0] != "start"], resume, gaps)

    def _kill_at(self, kills: list[Stop], before: Schedule, gaps: Gaps) -> None:
        """Try each kill. After a failure, go on to the next safe one, where the danger ends."""
        gaps.found += len(kills)
        is_unsafe = False
        for kill in kills:
            for schedule in ((*before, kill), (*before, vaguer(kill))):
                if not self._has_time():
                    return
                if len(self._trials.result(schedule).trial.stops) == len(schedule):
                    gaps.hit += 1
                    was_unsafe = is_unsafe
                    is_unsafe = self._trials.fails(schedule)
                    if was_unsafe and not is_unsafe:
                        return
                    break

    def _first_to_fail(self) -> Schedule | None:
        for schedule in self._schedules():
            if not self._has_time():
                break
            if self._trials.fails(schedule):
                return schedule
        return None

    def _schedules(self) -> Iterator[Schedule]:
        """Yield schedules that cover each kind of stop and each moment, and then random ones."""
        half, third, fifth = (max(1, self._records // parts) for parts in (2, 3, 5))
        fixed: list[Schedule] = [
            (Stop("term", "during", half),),
            (Stop("kill", "after", third, self._torn), Stop("kill", "after", 1, self._torn)),
            (Stop("outage", "after", third),),
            (Stop("term-twice", "after", half),),
            (Stop("kill", "start"), Stop("kill", "end")),
            (Stop("429", "after", third),),
            (Stop("400", "after", third),),
            (Stop("reorder", "start"),),
            (Stop("500", "after", fifth), Stop("429-retry-after", "after", fifth)),
            tuple(Stop(kind, "after", fifth) for kind in ("cut", "reset", "hang")),
        ]
        kinds = KINDS if self._replayed else SIGNALS
        fixed = [schedule for schedule in fixed if schedule[0].kind in kinds]
        yield from fixed[: self._count]
        if self._count > len(fixed):
            from pytest_batchgpu.crash.search import draw_schedules

            count = self._count - len(fixed)
            yield from draw_schedules(count, self._records, kinds, self._torn, self._seed)

    def _shrink(self, failing: Schedule) -> None:
        from pytest_batchgpu.crash.search import shrink

        if not (self._replayed and self._evidence.trials[0].stops):
            return
        deadline = time.monotonic() + self._job.time_budget
        most = len(self._evidence.trials) + MAX_SHRINK_TRIALS

        def fails(schedule: Schedule) -> bool:
            may_run = time.monotonic() < deadline and len(self._evidence.trials) < most
            return (may_run or schedule in self._trials) and self._trials.fails(schedule)

        shrink(failing, fails, self._seed)
