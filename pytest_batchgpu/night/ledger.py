"""The checks that a job has made of its rows, and what they show. They outlive a restart.

The sample is the rows whose keys are smallest. Keys are hashes, so that is a random sample, and it
stays the same from one night to the next. It grows by one rule: each bad row that is caught raises
the share that has to be checked.
"""

import contextlib
import math
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from pytest_batchgpu.analysis.census import A_FEW
from pytest_batchgpu.analysis.sample import LEAST_SHARE, chance_needed, most_missed, rows_allowed
from pytest_batchgpu.errors import InputError, SaveError
from pytest_batchgpu.evidence.bounds import BAD_RECORDS
from pytest_batchgpu.night.progress import DONE, Progress
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.settings.schema import Limits

Method = Literal["token scores", "asking again", "canaries"]

_MOST_GROWTH = 8
"""The sample grows at most so many times, for the bad rows in it or for checks that miss some."""
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS checks (at INTEGER PRIMARY KEY, json BLOB);
CREATE TABLE IF NOT EXISTS tokens (at INTEGER PRIMARY KEY, packed BLOB);
"""


class Check(Struct, omit_defaults=True):
    at: int
    """When its row was saved, or its canary was sent."""
    method: Method
    id: str
    key: int = 0
    server: str | None = None
    fault: str | None = None
    seen: float = 1.0
    """The share of bad rows that such a check notices. It is 0 if the check could not be made."""
    unseen: str | None = None
    """What this one cannot see, beyond what its method cannot."""
    tokens_disagree: bool = False
    """The row's tokens seemed to be another's, so only its text was checked."""


class _Case(NamedTuple):
    """One way to bound the bad rows."""

    presumed: int
    """Rows that were not caught, and count as bad all the same."""
    seen: float
    """The share of the other bad rows that the checks notice."""


class Ledger:
    """Keeps the checks in OUTPUT.checks, an SQLite file, with the tokens yet to be scored."""

    def __init__(self, file: Path, progress: Progress, limits: Limits) -> None:
        self._file = file
        self._progress = progress
        self._keys = np.frombuffer(progress.batch.keys, np.uint64)
        asked = limits.max_bad_records
        self.margin = BAD_RECORDS.size_in(limits)
        self._allowed = rows_allowed(self.margin, progress.batch.row_count)
        self._tolerated = max(self._allowed, A_FEW - 1) if asked is None else self._allowed
        self.current: dict[int, Check] = {}
        """The checks of the answers that the journal holds now, by position."""
        self.caught: dict[int, Check] = {}
        """The first bad answer of each row, by position. It counts after the row was redone too."""
        self.canaries: list[Check] = []
        try:
            self._database = sqlite3.connect(file, isolation_level=None)
            self._database.executescript(_SCHEMA)
            saved = self._database.execute("SELECT json FROM checks ORDER BY at").fetchall()
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot open {file}: {error}. If it is damaged, remove it: it holds no answers."
            ) from None
        self._restore([msgspec.json.decode(line, type=Check) for (line,) in saved])

    def add(self, check: Check, position: int | None = None) -> None:
        with self._writing() as database:
            line = msgspec.json.encode(check)
            database.execute("REPLACE INTO checks VALUES (?, ?)", (check.at, line))
        self._take(check, position)

    def keep_tokens(self, at: int, tokens: Tokens) -> None:
        with self._writing() as database:
            packed = msgspec.msgpack.encode(tokens)
            database.execute("REPLACE INTO tokens VALUES (?, ?)", (at, packed))

    def tokens_at(self, at: int) -> Tokens | None:
        found = self._database.execute("SELECT packed FROM tokens WHERE at = ?", (at,)).fetchone()
        return msgspec.msgpack.decode(found[0], type=Tokens) if found else None

    def erase(self, checks: Collection[Check]) -> None:
        times = {check.at for check in checks}
        with self._writing() as database:
            listed = msgspec.json.encode(list(times)).decode()
            database.execute(
                "DELETE FROM checks WHERE at IN (SELECT value FROM json_each(?))", [listed]
            )
        self.canaries = [check for check in self.canaries if check.at not in times]
        self.caught = {p: check for p, check in self.caught.items() if check.at not in times}
        self.current = {p: check for p, check in self.current.items() if check.at not in times}

    def forget_the_withdrawn(self) -> None:
        self.current = {p: check for p, check in self.current.items() if self._is_current(p, check)}

    def drop_canaries_and_tokens(self) -> None:
        """The job is finished. Only the checks of its rows are of use to another night."""
        self.erase(self.canaries)
        with self._writing() as database:
            database.executescript("DELETE FROM tokens; VACUUM;")

    def close(self) -> None:
        self._database.close()

    @property
    def of_rows(self) -> list[Check]:
        """Each row's first check that could be made, in the order in which the rows were saved."""
        checks = (check for check in (self.current | self.caught).values() if check.seen)
        return sorted(checks, key=lambda check: check.at)

    @property
    def to_redo(self) -> list[int]:
        """The positions of the rows that still hold the answer that was caught."""
        return [p for p, check in self.caught.items() if self._is_current(p, check)]

    @property
    def seen(self) -> float:
        """The share of bad rows that the checks notice."""
        return min(self._cases(), key=self._most_not_caught).seen

    @property
    def share(self) -> float:
        """The share of the rows that has to be checked, by what is known so far."""
        caught = len(self.caught)
        enough = []
        for presumed, seen in self._cases():
            if presumed > self._allowed or seen * _MOST_GROWTH < 1:
                continue
            needed = chance_needed(caught + presumed, self._allowed - presumed)
            if not presumed or needed <= self.largest_share:
                enough.append(needed / seen)
        # If no sample could show the margin, check as many as for checks that miss nothing.
        return min(1, max(LEAST_SHARE, min(enough, default=chance_needed(caught, self._allowed))))

    @property
    def largest_share(self) -> float:
        return min(1, max(2 * LEAST_SHARE, _MOST_GROWTH * chance_needed(0, self._allowed)))

    @property
    def has_caught_too_many(self) -> bool:
        return chance_needed(len(self.caught), self._allowed) > self.largest_share

    def is_among(self, share: float, position: int) -> bool:
        return self._progress.batch.keys[position] < share * 2**64

    def unchecked(self) -> list[int]:
        """Return the finished rows of the sample that have no check yet."""
        is_done = np.frombuffer(self._progress.states, np.uint8) == DONE
        sample = np.flatnonzero(is_done & (self._keys <= self.share * 2.0**64))
        return [position for position in sample.tolist() if position not in self.current]

    def most_bad(self) -> int:
        """Return the most rows that can be bad, at 95% confidence, once none is ``unchecked``."""
        still_bad = sum(check.fault is not None for check in self.current.values())
        not_caught = min(map(self._most_not_caught, self._cases()))
        return min(self._progress.totals.done, still_bad + not_caught)

    def has_shown_the_margin(self) -> bool:
        """Whether the bound is within the margin. The default margin always allows two rows."""
        return self.most_bad() <= self._tolerated

    def _cases(self) -> list[_Case]:
        """A row whose tokens disagree may be a swap that its text hid.

        So either the checks notice only as much as those rows' did, or each such row counts as bad.
        """
        checks = list(self.current.values())
        doubted = [c for c in (self.current | self.caught).values() if c.tokens_disagree]
        by_text = _Case(0, min(_mean_seen(checks), _mean_seen(doubted)))
        if not doubted:
            return [by_text]
        cleared = sum(check.tokens_disagree and not check.fault for check in checks)
        return [by_text, _Case(cleared, _mean_seen([c for c in checks if not c.tokens_disagree]))]

    def _most_not_caught(self, case: _Case) -> int:
        bad = len(self.caught) + case.presumed
        return case.presumed + most_missed(bad, self.share * case.seen, self._progress.totals.done)

    def _restore(self, checks: list[Check]) -> None:
        wanted = np.array([check.key for check in checks], np.uint64)
        known = np.flatnonzero(np.isin(self._keys, wanted))
        positions = dict(zip(self._keys[known].tolist(), known.tolist(), strict=True))
        stale = []
        for check in checks:
            position = positions.get(check.key)
            if check.method == "canaries" and not self._progress.is_new:
                self._take(check, None)
            elif position is None or self._progress.is_new:
                stale.append(check)
            elif check.fault or (check.seen and self._is_current(position, check)):
                self._take(check, position)
            else:
                stale.append(check)
        self.erase(stale)

    def _take(self, check: Check, position: int | None) -> None:
        if position is None:
            self.canaries.append(check)
            return
        if check.fault:
            self.caught.setdefault(position, check)
        if self._is_current(position, check):
            self.current[position] = check

    def _is_current(self, position: int, check: Check) -> bool:
        progress = self._progress
        return progress.states[position] == DONE and progress.saved_at[position] == check.at

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            yield self._database
        except sqlite3.Error as error:
            raise SaveError(f"Cannot write to {self._file}: {error}. Free some space.") from None


def _mean_seen(checks: Collection[Check]) -> float:
    """Round down to a whole percent."""
    if not checks:
        return 1
    return math.floor(100 * sum(check.seen for check in checks) / len(checks) + 1e-6) / 100
