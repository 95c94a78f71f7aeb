"""Finds the rows that a faulty engine may have written, and takes them back to be redone."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_batchgpu.errors import saving
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.ledger import Check, Ledger
from pytest_batchgpu.night.progress import TODO, Progress
from pytest_batchgpu.night.status import Status


class Suspects(NamedTuple):
    """What one server wrote between two times."""

    server: str | None
    """None in a job that has only one."""
    since: int
    until: float = math.inf

    def rows_in(self, progress: Progress) -> list[int]:
        if self.server not in progress.servers:
            return []
        saved_at = np.frombuffer(progress.saved_at, np.int64)
        is_suspect = (
            (np.frombuffer(progress.states, np.uint8) != TODO)
            & (np.frombuffer(progress.server_of, np.uint16) == progress.servers.index(self.server))
            & (self.since <= saved_at)
            & (saved_at <= self.until)
        )
        positions: list[int] = np.flatnonzero(is_suspect).tolist()
        return positions

    def checks_in(self, ledger: Ledger) -> list[Check]:
        checks = [*ledger.current.values(), *ledger.caught.values(), *ledger.canaries]
        return [c for c in checks if c.server == self.server and self.since <= c.at <= self.until]


class QualityLost(Exception):
    """A job's answers have gone bad."""

    def __init__(self, message: str, suspects: Suspects, first_flag: int) -> None:
        super().__init__(message)
        self.suspects = suspects
        self.first_flag = first_flag


class Repairs:
    """Moves rows from the journal to OUTPUT.suspect, which holds those of the latest start."""

    def __init__(self, journal: Journal, ledger: Ledger | None, file: Path, status: Status) -> None:
        self._journal = journal
        self._ledger = ledger
        self._file = file
        self._status = status
        self._repaired_at: dict[str | None, int] = {}

    def begin(self, lost: QualityLost) -> tuple[Suspects, bool]:
        """Return what to take back, and whether no clean run has followed the last repair."""
        suspects = lost.suspects
        repaired_at = self._repaired_at.get(suspects.server, -1)
        self._repaired_at[suspects.server] = self._journal.now()
        if suspects.since <= repaired_at < lost.first_flag:
            # The last repair has redone the rows before it.
            return suspects._replace(since=repaired_at), True
        return suspects, False

    def take_back(self, suspects: Suspects) -> int:
        """Take back a whole stretch. Its rows will be new, so its checks no longer count."""
        count = self._withdraw(suspects.rows_in(self._journal))
        if self._ledger:
            self._ledger.erase(suspects.checks_in(self._ledger))
        return count

    def take_back_what_was_caught(self) -> int:
        caught = self._ledger.to_redo if self._ledger else []
        copies = self._journal.batch.order.with_copies(caught) if caught else []
        return self._withdraw([each for each in copies if self._journal.states[each] != TODO])

    def take_back_what_was_in_doubt(self) -> int:
        """Do at a start what a kill kept the last one from doing."""
        doubts = _in_doubt(self._ledger) if self._ledger else []
        return sum(map(self.take_back, doubts)) + self.take_back_what_was_caught()

    def _withdraw(self, positions: list[int]) -> int:
        if not positions:
            return 0
        journal = self._journal
        with saving(self._file), self._file.open("ab" if self._status.suspect else "wb") as file:
            file.writelines(map(journal.line_at, positions))
        ids = [journal.batch[position].id for position in positions]
        self._status.suspect = list(dict.fromkeys([*self._status.suspect, *ids]))
        journal.withdraw(positions)
        if self._ledger:
            self._ledger.forget_the_withdrawn()
        return len(positions)


def _in_doubt(ledger: Ledger) -> list[Suspects]:
    """Return what each server wrote since its last clean canary, if a flagged one came after."""
    doubts = []
    for server in {check.server for check in ledger.canaries}:
        own = sorted((c for c in ledger.canaries if c.server == server), key=lambda c: c.at)
        if own[-1].fault:
            clean = [check.at for check in own if not check.fault]
            doubts.append(Suspects(server, max(clean, default=own[0].at)))
    return doubts
