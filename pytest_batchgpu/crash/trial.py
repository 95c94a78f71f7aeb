"""Runs one job to its end under one schedule of stops."""

import asyncio
import math
import shutil
import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.crash.faults import Faults
from pytest_batchgpu.crash.inspection import CallLog, inspect_output
from pytest_batchgpu.crash.operations import SCRATCH, Follower, Gap
from pytest_batchgpu.crash.output import JobOutput, Unreadable
from pytest_batchgpu.crash.progress import OutputWatch, TrialProgress
from pytest_batchgpu.crash.schedule import SIGNALS, Schedule, Stop, format_schedule
from pytest_batchgpu.crash.subject import OUTPUT, JobUnderTest, Start
from pytest_batchgpu.evidence.trials import Ids, StopEvidence, Trial
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.machine.child import Child
from pytest_batchgpu.routes.exchange import Reply

OUTAGE_S = 1.0
_POLL_S = 0.005
_SETTLE_S = {True: 0.25, False: 0.03}
"""Time for the job to act on what it was sent before the stop, live and on replay."""
_MANY_REFUSALS = 10
_STUCK_S = 15.0


@dataclass(frozen=True)
class TrialOptions:
    live: bool
    exact: bool | None = None
    """Whether its file operations are traced, or only watched. With None they are not followed."""
    budget_s: float = math.inf
    """Once the job has worked for so long it is ended, and has not failed."""
    instead: Mapping[str, Reply] = field(default_factory=dict)
    """Replies to give in place of the engine's, by record."""


class Finished(NamedTuple):
    trial: Trial
    run: "TrialRun"


class TrialRun:
    """One trial.

    It starts the job, waits until the next stop is due, and makes that stop. After a signal, or a
    fault that made the job exit, it empties the scratch folder and starts the job again. When the
    job has ended by itself, its output is audited against its input.
    """

    def __init__(self, job: JobUnderTest, schedule: Schedule, options: TrialOptions) -> None:
        self.progress = TrialProgress(len(job.records))
        self.saved: dict[str, Row] = {}
        """The rows that hold an answer in the end."""
        self.gaps: list[Gap] = []
        """Between the file operations of the job's last start."""
        self._job = job
        self._schedule = schedule
        self._options = options
        self._folder = Path(tempfile.mkdtemp(dir=job.input.parent))
        self._output = JobOutput(
            self._folder / OUTPUT, job.settings.job, job.id_field, job.given_rows
        )
        self._watch = None if job.proxy else OutputWatch(self._output, self.progress)
        self._faults = Faults(job.settings.job.hang)
        self._stops: list[StopEvidence] = []
        self._once_saved: set[str] = set()
        self._began = time.monotonic()
        self._start: Start | None = None
        self._was_in_an_outage = False
        self._exits_at_a_refusal = 0

    async def run(self) -> Trial:
        if self._job.proxy:
            self._job.proxy.follow(self.progress, self._faults, self._options.instead)
        try:
            failure = await self._run_schedule(list(self._schedule))
            await self._end_the_job()
            return self._result(failure)
        finally:
            await self._end_the_job()
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _run_schedule(self, pending: list[Stop]) -> str | None:
        """Run the job through the ``pending`` stops. Return why it did not finish, or None."""
        while True:
            child = self._ready_for(pending[0] if pending else None)
            if failure := await self._until_due_or_ended(child):
                return failure
            if child.status is None and not (pending and self.progress.due):
                return None
            if child.status is None and await self._apply(pending.pop(0), child):
                continue
            if not child.status:
                return None
            if self._faults.refusals:
                self._exits_at_a_refusal += 1
            if self._exits_at_a_refusal > 1:
                # The job exited twice on a record that always gets HTTP 400. That is correct.
                return None
            if not (
                self._was_in_an_outage or self._faults.struck_this_start or self._faults.refusals
            ):
                when = "After a stop it" if self._stops else "It"
                return f"{when} {child.how_it_ended()}.{child.log_tail(6)}"
            # The job gave up on the engine, which counts as a stop too.
            await self._lose_the_machine(torn=False)

    def _ready_for(self, stop: Stop | None) -> Child:
        """Arm the next stop, and start the job unless it is running."""
        self.progress.arm(stop)
        if self._start is None:
            if self._stops:
                self._stops[-1].restarted_s = self._now()
            follower = None if self._options.exact is None else Follower(exact=self._options.exact)
            self.gaps = follower.log if follower else []
            self._start = Start(self._job, self._folder, follower, self.progress.make_stop_due)
        if self._start.follower:
            self._start.follower.arm(stop)
        return self._start.child

    async def _until_due_or_ended(self, child: Child) -> str | None:
        proxy = self._job.proxy
        progress = self.progress
        while True:
            ended = child.status is not None
            if self._watch:
                self._watch.poll()
            last = self._stops[-1] if self._stops else None
            if last and last.recovery_s is None and progress.first_move_at:
                since = last.at_s + OUTAGE_S if last.restarted_s is None else last.restarted_s
                last.recovery_s = max(0.0, progress.first_move_at - self._began - since)
            if proxy and proxy.engine_error:
                raise proxy.engine_error
            if ended or progress.due or progress.worked_s > self._options.budget_s:
                return None
            if stall := self._stall():
                return stall + child.log_tail(6)
            await asyncio.sleep(_POLL_S)

    def _stall(self) -> str | None:
        idle_s = time.monotonic() - self.progress.moved_at
        if idle_s > _STUCK_S and (times := self._faults.refusals.total()) > _MANY_REFUSALS:
            return f"It sent a refused record {times:,} times, and never gave up on it."
        loading = self._watch and self.progress.first_move_at is None
        setting = "start_timeout" if loading else "stall_timeout"
        if idle_s > (limit := getattr(self._job.settings, setting)):
            return f"It made no progress for {units.duration(limit)} ({setting})."
        return None

    async def _apply(self, stop: Stop, child: Child) -> bool:
        """Make the stop, and return whether the trial goes on. If not, the job ended by itself."""
        proxy = self._job.proxy
        progress = self.progress
        if proxy and stop.moment not in ("end", "between"):
            await asyncio.sleep(_SETTLE_S[self._options.live])
        evidence = StopEvidence(stop=str(stop), at_s=self._now(), working_s=progress.working_s)
        if stop.moment == "between":
            evidence.between = list(self.gaps[-1])
            # Its saved work may be in a file that we cannot read, such as a checkpoint.
            evidence.had_saved = evidence.between[0].startswith(("truncate", "unlink", "rename"))
        if stop.kind in SIGNALS:
            return await self._signal(stop, child, evidence)
        if stop.kind == "outage" and proxy:
            proxy.down = self._was_in_an_outage = True
            progress.responses_allowed.set()
            await child.wait(OUTAGE_S)
            proxy.down = False
        else:
            self._faults.arm(stop.kind, evidence.struck)
        self._record(evidence)
        return child.status is None

    async def _signal(self, stop: Stop, child: Child, evidence: StopEvidence) -> bool:
        if stop.kind != "kill":
            child.send(signal.SIGTERM)
            self.progress.responses_allowed.set()
            if stop.kind == "term-twice":
                await asyncio.sleep(0.02)
                child.send(signal.SIGTERM)
            await child.wait(self._job.settings.job.grace)
        while child.status is None:
            child.send(signal.SIGKILL)
            await child.wait(0.2)
        if child.status == 0 and stop.kind == "kill":
            return False
        if self._watch:
            self._watch.poll()
        # An output that appears all at once gives no moment at which work could be lost.
        is_whole = self._watch and len(self.progress.finished) >= len(self._job.records)
        if self._stops or stop.moment == "end" or not is_whole:
            self._record(evidence)
        await self._lose_the_machine(torn=stop.torn)
        return True

    def _record(self, evidence: StopEvidence) -> None:
        self._stops.append(evidence)
        self.progress.charge_to(evidence)

    async def _lose_the_machine(self, *, torn: bool) -> None:
        """End the job and empty its scratch folder, as losing its machine would."""
        await self._end_the_job()
        self._once_saved |= self._output.saved_ids()
        if self._stops:
            last = self._stops[-1]
            self.progress.charge_to(last)
            last.recovery_s = None
            last.had_saved |= bool(last.between and self._once_saved)
        shutil.rmtree(self._folder / SCRATCH, ignore_errors=True)
        self._was_in_an_outage = False
        self._faults.start_afresh()
        if torn:
            self._output.tear()

    async def _end_the_job(self) -> None:
        if start := self._start:
            self._start = None
            await start.end()
        if self._job.proxy:
            self._job.proxy.forget_callers()
            self._job.proxy.down = False
        self.progress.responses_allowed.set()

    def _result(self, failure: str | None) -> Trial:
        proxy = self._job.proxy
        progress = self.progress
        ids = self._job.ids
        trial = Trial(
            schedule=format_schedule(self._schedule),
            live=self._options.live,
            records=len(ids),
            elapsed_s=self._now(),
            stops=self._stops,
            failure=failure,
            calls=proxy.count if proxy else None,
            repeated_calls=proxy.count - len(proxy.distinct) if proxy else None,
        )
        try:
            contents = self._output.read()
        except Unreadable as error:
            trial.failure = failure or f"Its output cannot be read. {error}"
            trial.unreadable = True
            return trial
        call_log = None
        if proxy:
            struck = self._faults.struck
            all_traced = not proxy.calls.untraced
            call_log = CallLog(progress.began_at, progress.finished, struck, all_traced)
        audit, self.saved, invented, reported = inspect_output(
            contents, ids, call_log, self._folder
        )
        trial.vanished = Ids.of(sorted(self._once_saved.intersection(audit.missing)))
        if self._exits_at_a_refusal > 1:
            trial.left_undone = len({*audit.missing} - self._faults.refusals.keys())
        else:
            trial.missing = Ids.of(audit.missing)
        trial.duplicated = Ids.of(sorted(audit.duplicated))
        trial.failed = Ids.of(sorted(audit.failed))
        trial.unexpected = Ids.of(audit.unexpected)
        trial.torn = audit.torn
        trial.invented = Ids.of(invented)
        trial.reported = Ids.of(reported)
        return trial

    def _now(self) -> float:
        return time.monotonic() - self._began
