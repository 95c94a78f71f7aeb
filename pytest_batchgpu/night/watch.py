"""Watches a job against its rehearsal, and stops it when the answers' quality goes."""

from pytest_batchgpu import units
from pytest_batchgpu.checks.canaries import (
    Controls,
    since_the_onset,
    window_sizes,
    worst_stretch,
)
from pytest_batchgpu.errors import QualityLost
from pytest_batchgpu.night.caller import Call
from pytest_batchgpu.night.canary_log import SECOND_LOOKS, CanaryLog, Judged
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.rehearsal import Canary, Rehearsal
from pytest_batchgpu.night.status import Rehearsed
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import one_line

RECORDS_PER_CANARY = 100
_FALSE_ALARM_RATE = 0.01
"""For a whole job."""
_DOUBTFUL = 0.12
"""Flags that a healthy engine earns less often than this get a second look."""


class Watch:
    """Decides when a canary is due, and judges its answer.

    Each answer is flagged or not, against the rehearsal's. A few flags earn more canaries at once.
    More than a healthy engine would earn raise QualityLost, after the log has recorded how far back
    the rows are suspect.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        journal: Journal,
        log: CanaryLog,
        figures: Rehearsed,
        redact: Redactor,
    ) -> None:
        """It counts its canaries in ``figures``."""
        self._journal = journal
        self._log = log
        self._figures = figures
        self._redact = redact
        self._controls: Controls | None
        self._canaries, self._controls = rehearsal.canaries() or ([], None)
        self._flags = [each.fault is not None for each in log.judged]
        figures.canaries = len(self._flags)
        figures.spoiled_canaries = sum(self._flags)
        self._next = len(self._flags)
        self._owed = 1
        self._records_since = 0
        self._sent_after: dict[str, int | None] = {}
        tests = (1 + len(journal.states) / RECORDS_PER_CANARY) * len(window_sizes(self._size))
        self._alpha = _FALSE_ALARM_RATE / tests

    @property
    def _size(self) -> int:
        return max(1, len(self._canaries))

    def blind_spot(self) -> str | None:
        if self._controls is None:
            return "The rehearsal saved too few requests for canaries, so quality is not watched."
        seen = self._controls.share_of_swaps_seen()
        healthy = self._controls.healthy_rate
        if seen < 2 * healthy:
            return (
                f"The canaries would notice only {units.share(seen)} of swapped answers, and"
                f" {units.share(healthy)} may be flagged on a healthy engine. A swap may go unseen."
            )
        return None

    def canary_due(self) -> Canary | None:
        """Return a canary to send in place of the next record, if one is due."""
        if not self._canaries:
            return None
        if not self._owed:
            self._records_since = (self._records_since + 1) % RECORDS_PER_CANARY
            self._owed += not self._records_since
            return None
        canary = self._canaries[self._next % self._size]
        self._owed = self._owed - 1
        self._next = self._next + 1
        self._sent_after.setdefault(canary.id, self._journal.latest)
        return canary

    def see(self, first: Call) -> None:
        """Take note of a record's first attempt. The rehearsal made only one."""
        self._figures.first_tries += 1
        self._figures.invalid_first_tries += first.answer.model_ran and bool(first.answer.fault)

    def judge(self, canary: Canary, call: Call) -> None:
        log = self._log.judged
        after = self._sent_after.pop(canary.id, log[-1].after if log else None)
        if (
            self._controls is None or not call.answer.model_ran
        ):  # An outage says nothing of quality.
            return
        text = call.answer.text
        fault = "no answer" if call.answer.fault else self._controls.fault(canary.id, text)
        self._flags.append(fault is not None)
        self._figures.canaries += 1
        if fault is None:
            self._log.add(Judged(canary.id, after, None))
        else:
            shown = one_line(self._redact(text), 120)
            self._flag(Judged(canary.id, after, fault, shown), self._controls)

    def _flag(self, judged: Judged, controls: Controls) -> None:
        self._figures.spoiled_canaries += 1
        stretch = worst_stretch(self._flags, controls.healthy_rate, self._size)
        if stretch.p < self._alpha:
            judged.suspects = since_the_onset(self._flags, stretch)
            judged.stops = True
        elif stretch.p < _DOUBTFUL:
            judged.suspects = stretch.size + 1
            self._owed += SECOND_LOOKS
        self._log.add(judged)
        if judged.stops:
            raise QualityLost(
                f"Quality has gone: {stretch.flagged:,} of the last {stretch.size:,} rehearsed"
                f" records got a spoiled answer. That of id {one_line(judged.id, 60)} is"
                f' {judged.fault}: "{judged.text}".'
            )
