"""Keeps a job's status up to date."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.status import Status
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.window import night_of

_PACE_SPAN_S = 300.0
_BATCHES_TO_SETTLE = 2


class Tracker:
    def __init__(
        self,
        file: Path,
        journal: Journal,
        window: Window | None,
        until: datetime | None,
        batch_size: int,
    ) -> None:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
        self._file = file
        self._journal = journal
        self._batch_size = batch_size
        self._price = (window.price_per_hour or window.spot_price_per_hour) if window else None
        before = (None if journal.is_new else Status.read(file)) or Status()
        began = datetime.now(UTC) if before.state == "finished" else before.began
        self.status = Status(
            records=journal.batch.row_count,
            began=began,
            held_s=before.held_s,
            worked_s=before.worked_s,
            rehearsed=before.rehearsed,
            deadline=until or (_end_of(window, began) if window else None),
        )
        self._is_working = False
        self._updated_at = time.monotonic()
        self._has_work = False
        self._requests_left: Callable[[], int] = lambda: 0
        self._left_at_first = 0
        self._readings: deque[tuple[float, int]] = deque()

    def begin_a_pass(self, requests_left: Callable[[], int]) -> None:
        """The pace is in requests. Rows that share one take no time, and would flatter it."""
        self._requests_left = requests_left
        self._left_at_first = requests_left()
        self._readings.clear()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.update()
        self._is_working = True
        try:
            yield
        finally:
            self.update()
            self._is_working = False

    def update(self) -> Status:
        status = self.status
        now = time.monotonic()
        left = self._requests_left()
        for name, value in structs.asdict(self._journal.totals).items():
            setattr(status, name, value)
        passed_s = now - self._updated_at
        self._updated_at = now
        status.left = self._journal.left
        if status.left or self._is_working:  # A redo can give a finished job work.
            self._has_work = True
        if self._has_work:
            status.held_s += passed_s
        if self._is_working:
            status.worked_s += passed_s
        status.cost = self._price and self._price * status.held_s / 3600
        status.records_per_s = rate = self._pace(now, left) if self._is_working and left else None
        finish = datetime.now(UTC) + timedelta(seconds=left / rate) if rate else None
        status.expected_finish = finish
        status.on_time = finish <= status.deadline if finish and status.deadline else None
        return status

    def save(self) -> None:
        self.update().save(self._file)

    def _pace(self, now: float, left: int) -> float | None:
        """Return the recent pace. The first batch's answers come in a rush, and are left out."""
        readings = self._readings
        if self._left_at_first - left >= self._batch_size:
            readings.append((now, left))
        while len(readings) > 1 and now - readings[1][0] > _PACE_SPAN_S:
            readings.popleft()
        if not readings:
            return None
        finished = readings[0][1] - left
        span_s = now - readings[0][0]
        is_known = finished >= _BATCHES_TO_SETTLE * self._batch_size or span_s > _PACE_SPAN_S
        return finished / span_s if is_known else None


def _end_of(window: Window, began: datetime) -> datetime:
    """Return when the GPU has to be handed back, in the window that is open or opens next."""
    now = datetime.now(UTC)
    night = night_of(window, now - timedelta(seconds=night_of(window, now).length_s))
    opened = night.opens or began - timedelta(seconds=window.preparation)
    return opened + timedelta(seconds=night.length_s - window.handback)
