"""Follows a job's progress, to place its stops and to count what it does again."""

import asyncio
import time

from pytest_batchgpu.crash.output import JobOutput
from pytest_batchgpu.crash.schedule import Stop
from pytest_batchgpu.evidence.trials import StopEvidence


class TrialProgress:
    """One trial's account of which records were begun and finished, and when a stop is due."""

    def __init__(self, records: int) -> None:
        self.finished: set[str] = set()
        self.began_at: dict[str, float] = {}
        self.ended_at: dict[str, float] = {}
        self.moved_at = time.monotonic()
        self.first_move_at: float | None = None
        self.due = False
        self.working_s = 0.0
        self.responses_allowed = asyncio.Event()
        """Cleared while a stop is due. The proxy then holds responses, so the job waits there."""
        self._records = records
        self._stop: Stop | None = None
        self._begun: set[str] = set()
        self._ended: set[str] = set()
        self._since_last_stop: set[str] = set()
        self._before: dict[str, StopEvidence] = {}
        self._kept: list[tuple[StopEvidence, set[str]]] = []
        """For each stop, the records that were finished by then and have not been done again."""

    def arm(self, stop: Stop | None) -> None:
        self._stop = stop
        self.due = False
        self._begun = set()
        self._ended = set()
        self.moved_at = time.monotonic()
        self.first_move_at = None
        self.responses_allowed.set()

    async def until_responses_are_allowed(self) -> None:
        while not self.responses_allowed.is_set():
            await self.responses_allowed.wait()

    def begin(self, record: str) -> None:
        """Note a record's first call. Later ones are ignored, so that a job in a loop stalls."""
        if record in self._begun:
            return
        self._move()
        self._begun.add(record)
        self.began_at[record] = self.moved_at
        self.count_redone(record)
        if (
            self._stop
            and self._stop.moment in ("start", "during")
            and len(self._begun) == self._stop.n
        ):
            self.make_stop_due()

    def end(self, record: str) -> None:
        if record in self._ended:
            return
        self._move()
        self._ended.add(record)
        self.ended_at[record] = self.moved_at
        self.finished.add(record)
        self._since_last_stop.add(record)
        match self._stop:
            case Stop(moment="after", n=n) if len(self._ended) == n:
                self.make_stop_due()
            case Stop(moment="end") if len(self.finished) >= self._records:
                self.make_stop_due()

    def count_redone(self, record: str) -> None:
        """If the record was finished before a stop, count it as work that the stop cost."""
        if stop := self._before.pop(record, None):
            stop.redone += 1
        for stop, kept in self._kept:
            kept.discard(record)
            stop.kept = len(kept)

    @property
    def worked_s(self) -> float:
        return self.moved_at - (self.first_move_at or self.moved_at)

    def make_stop_due(self) -> None:
        self._stop = None
        self.due = True
        self.working_s = self.worked_s
        self.responses_allowed.clear()

    def charge_to(self, stop: StopEvidence) -> None:
        stop.kept = stop.finished = len(self.finished)
        self._kept = [each for each in self._kept if each[0] is not stop]
        self._kept.append((stop, set(self.finished)))
        self._before |= dict.fromkeys(self._since_last_stop, stop)
        self._since_last_stop.clear()

    def _move(self) -> None:
        self.moved_at = time.monotonic()
        self.first_move_at = self.first_move_at or self.moved_at


class OutputWatch:
    """Follows a job that loads its own model, by the rows that appear in its output or vanish."""

    def __init__(self, output: JobOutput, progress: TrialProgress) -> None:
        self._output = output
        self._progress = progress
        self._signature: object = None
        self._ids: set[str] = set()

    def poll(self) -> None:
        try:
            stats = [(file, file.stat()) for file in self._output.files()]
            signature = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
            if signature == self._signature:
                return
            ids = self._output.saved_ids()
        except OSError:  # The job renamed a file under us.
            return
        for record in self._ids - ids:
            self._progress.count_redone(record)
        for record in ids - self._ids:
            self._progress.begin(record)
            self._progress.end(record)
        self._signature = signature
        self._ids = ids
