"""How a job stands. The job saves this every few seconds, and no result depends on it."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from msgspec import Struct, field

from pytest_batchgpu import units
from pytest_batchgpu.analysis.census import Census, shares_line
from pytest_batchgpu.errors import SaveError
from pytest_batchgpu.evidence.bounds import Bounds
from pytest_batchgpu.files.durable import replacing
from pytest_batchgpu.night.progress import Changes
from pytest_batchgpu.night.results import Totals
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stats import fisher
from pytest_batchgpu.text import abbreviate

WORK_LEFT = 3
_SILENT_FOR = timedelta(minutes=2)
_SLOW = 0.8
_NOTABLE_RISE = 0.02
_UNLIKELY = 1e-4


class Rehearsed(Struct, kw_only=True):
    folder: str
    forecast_s: float | None
    """For the whole input, from its first request."""
    requests: int | None = None
    """How many that is for. Rows with the same deterministic request count as one."""
    records: int
    """How many the two shares were measured on."""
    cut_off_share: float
    invalid_share: float
    canaries: int = 0
    spoiled_canaries: int = 0
    first_tries: int = 0
    """The records that have finished since the job's latest start."""
    invalid_first_tries: int = 0
    """How many of those first got an invalid answer. A retry may have mended it."""


class Verification(Struct):
    checked: dict[str, int]
    """How many rows were checked, by the kind of evidence."""
    caught: int
    """The bad rows that it found one by one, and had done again."""
    unseen: list[str]
    """What that evidence cannot see."""


class Status(Totals, kw_only=True):
    state: Literal["running", "paused", "stopped", "killed", "finished", "not started"] = "running"
    reason: str | None = None
    """Why it is paused, or why it stopped."""
    records: int | None = None
    left: int | None = None
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    updated: datetime = field(default_factory=lambda: datetime.now(UTC))
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    held_s: float = 0.0
    """How long it has had the engine, over all its starts."""
    worked_s: float = 0.0
    """The same, without the engine's own start."""
    records_per_s: float | None = None
    """Over the last few minutes."""
    expected_finish: datetime | None = None
    deadline: datetime | None = None
    on_time: bool | None = None
    cost: float | None = None
    rehearsed: Rehearsed | None = None
    suspect: list[str] = field(default_factory=list)
    """The ids of the rows that were taken back when quality went, until the job starts again."""
    refusal_share: float | None = None
    commonest_share: float | None = None
    faults: list[str] = field(default_factory=list)
    """The limits that the answers miss. These three are known once the job has finished."""
    commonest_error: str | None = None
    """Among the first failed rows of a finished job."""
    changes: Changes | None = None
    """How the input differed from the saved rows, at the latest start."""
    bounds: Bounds = field(default_factory=Bounds)
    verification: Verification | None = None
    """These two are of a finished job that had a rehearsal."""

    @property
    def exit_status(self) -> int:
        if self.state in ("finished", "not started"):
            return 1 if self.failed or self.faults else 0
        return WORK_LEFT

    def take(self, census: Census, limits: Limits) -> None:
        self.refusal_share = census.refusal_share
        self.commonest_share = census.commonest_share
        self.faults = census.faults(limits)

    @classmethod
    def read(cls, file: Path) -> "Status | None":
        with contextlib.suppress(OSError, ValueError):
            status = msgspec.json.decode(file.read_bytes(), type=cls)
            if status.state in ("running", "paused") and status._has_died():
                status.state = "killed"
                status.expected_finish = None
                status.on_time = None
            return status
        return None

    def _has_died(self) -> bool:
        is_silent = datetime.now(UTC) - self.updated > _SILENT_FOR
        if self.host != socket.gethostname():
            return is_silent
        try:  # A job is silent while it writes a large table. A newer process only has its pid.
            return psutil.Process(self.pid).create_time() > self.updated.timestamp() and is_silent
        except psutil.NoSuchProcess:
            return True

    def save(self, file: Path) -> None:
        self.updated = datetime.now(UTC)
        # The journal reports a full disk, and an fsync would hold up the requests.
        with contextlib.suppress(SaveError), replacing(file, sync=False) as draft:
            draft.write(msgspec.json.encode(self))

    def counts(self) -> str:
        counts = f"{self.done:,} done, {self.failed:,} failed"
        if self.records is None:
            return f"{counts}."
        return f"{counts}, {self.left:,} left, of {units.count(self.records, 'record')}."

    def outlook(self) -> Iterator[str]:
        if self.records_per_s and self.expected_finish:
            line = f"At {units.number(self.records_per_s)} records/s, it ends at"
            yield f"{line} {_clock(self.expected_finish)}{self._margin(self.expected_finish)}."
        elif self.deadline and self.left:
            yield f"The deadline is {_clock(self.deadline)}."

    def figures(self) -> Iterator[str]:
        then = self.rehearsed
        yield f"Tokens: {self.prompt_tokens:,} read, {self.output_tokens:,} written."
        total = self.done + self.failed
        cut_off = then.cut_off_share if then else None
        yield f"Cut off at the token limit: {_share(self.cut_off, total, cut_off)}"
        yield f"Invalid answers: {_share(self.invalid, total, None)}"
        if then and then.invalid_first_tries:
            first = _share(then.invalid_first_tries, then.first_tries, then.invalid_share)
            yield f"Invalid at the first try: {first}"
        if self.commonest_error:
            yield f"The commonest error: {self.commonest_error.rstrip('.')}."
        if self.refusal_share is not None:
            yield shares_line(self.refusal_share, self.commonest_share)
        if self.worked_s:
            yield f"Time: {units.duration(self.worked_s)}{self._against_the_forecast()}."
        if self.cost is not None:
            yield f"Cost: {self.cost:,.2f}, for {units.duration(self.held_s)} with the engine."
        if then and then.canaries:
            yield f"Canaries: {then.spoiled_canaries:,} of {then.canaries:,} looked spoiled."
        if self.suspect and self.state != "finished":
            yield f"Suspect, and to be done again: {abbreviate(self.suspect, 10)}"
        if self.state == "finished":
            yield from self.proof()

    def proof(self) -> Iterator[str]:
        found = self.verification
        bound = self.bounds.bad_records
        if found is None or bound is None:
            why = (
                "the job is not finished"
                if self.rehearsed and self.left
                else "that needs --rehearsal"
            )
            yield f"The rows were not verified: {why}."
            return
        checked = " and ".join(f"{count:,} by {kind}" for kind, count in found.checked.items())
        redone = (
            f" It redid {units.count(len(self.suspect), 'suspect row')}." if self.suspect else ""
        )
        yield (
            f"With 95% confidence, at most {units.at_most(bound)} of the rows are"
            f" bad. Rows checked: {checked or 'none'}.{redone}"
        )
        if found.unseen:
            yield f"That cannot see: the model's own mistakes; {'; '.join(found.unseen)}."

    def warnings(self) -> dict[str, str]:
        """Say what is worse than in the rehearsal, or too late, by a name for each."""
        found = {fault: fault for fault in self.faults}
        if self.on_time is False:
            found["late"] = " ".join(self.outlook())
        if not (then := self.rehearsed):
            return found
        promised = (then.requests or self.records or 0) / then.forecast_s if then.forecast_s else 0
        if self.records_per_s is not None and self.records_per_s < _SLOW * promised:
            found["slow"] = (
                f"The pace is {units.number(self.records_per_s)} records/s, and the rehearsal"
                f" promised {units.number(promised)}."
            )
        for what, count, total, share in [
            ("cut off", self.cut_off, self.done + self.failed, then.cut_off_share),
            ("invalid", then.invalid_first_tries, then.first_tries, then.invalid_share),
        ]:
            before = round(share * then.records)
            risen = count > (share + _NOTABLE_RISE) * total
            if risen and fisher(before, then.records, count, total) < _UNLIKELY:
                found[what] = f"More answers are {what} than before: {_share(count, total, share)}"
        return found

    def _against_the_forecast(self) -> str:
        if not (self.rehearsed and self.rehearsed.forecast_s and self.records and self.done):
            return ""
        expected = self.rehearsed.forecast_s * (self.done + self.failed) / self.records
        off = self.worked_s / expected - 1
        return f", against a forecast of {units.duration(expected)} ({off:+.0%})"

    def _margin(self, finish: datetime) -> str:
        if self.deadline is None:
            return ""
        spare_s = (self.deadline - finish).total_seconds()
        side = "before" if spare_s >= 0 else "after"
        return f", {units.duration(abs(spare_s))} {side} the deadline of {_clock(self.deadline)}"


def _share(count: int, total: int, rehearsed: float | None) -> str:
    against = "" if rehearsed is None else f", and {units.share(rehearsed)} in the rehearsal"
    return f"{count:,} ({units.share(count / max(1, total))}{against})."


def _clock(moment: datetime) -> str:
    return f"{moment.astimezone():%a %H:%M:%S %Z}"
