"""Plays the whole job through many times: start-up, records, retries, interruptions, the drain."""

import heapq
import math
from dataclasses import dataclass, replace

import numpy as np

from pytest_batchgpu.analysis.pace import BETWEEN_RUNS, MeasuredPace
from pytest_batchgpu.analysis.sample import ROWS_A_CANARY, healthy_sample
from pytest_batchgpu.routes.sketch import Floats

NIGHTS = 4000
_MAX_INTERRUPTIONS = 3000
"""A job that has not finished after so many is taken never to finish."""
_DRAIN_BUDGET = 100_000
_SHORTEST_DRAIN = 0.3
_ALL_ALIKE = 0.01
_BETWEEN_STARTS = 0.2
"""How much the times of a start and of the files vary, with caches, disks and a free core."""


@dataclass(frozen=True)
class Verifying:
    """What ``batchgpu run`` spends on checking its rows."""

    margin: float
    scoring_s: float
    """For one answer's token scores."""

    def seconds(self, records: int, record_s: Floats) -> Floats:
        """A canary takes as long as a record. So does a check, before any scoring."""
        checks = healthy_sample(self.margin, records)
        return (checks + records / ROWS_A_CANARY) * record_s + checks * self.scoring_s


@dataclass(frozen=True)
class JobModel:
    records: int
    batch_size: int
    pace: MeasuredPace
    job_slowdown: float
    """How many times slower the user's job is than the measured pace."""
    replica_slowdown: float
    """How many times slower each record is with more replicas than were measured."""
    lengths: Floats
    """Representative of all the prompts."""
    lengths_in_order: Floats | None
    last_lengths: Floats | None
    ready_s: float
    """When preparation is done."""
    input_at_s: float
    load_s: float
    interruptions_per_s: float
    restart_wait_s: float
    redone_records: float
    deadline_s: float
    measured_start_s: float = 0.0
    """The part of ``load_s`` that was measured once, and not stated by the user."""
    output_s: float = 0.0
    """For writing the output, once the last record is done."""
    handling_s: float = 0.0
    """For each record: checking it before the start, and writing its row."""
    job_error: float = 0.0
    """The relative standard error of ``job_slowdown``."""
    records_since_the_pace: float = 0.0
    """How far along the pace's trend the engine is when the night begins."""
    verifying: Verifying | None = None

    @property
    def slowdown(self) -> float:
        return self.job_slowdown * self.replica_slowdown * self.trend_slowdown

    @property
    def trend_slowdown(self) -> float:
        """How many times slower than measured the night's middle record is."""
        trend = self.pace.trend
        return max(1.0, 1 + trend.per_record * self._to_mid_night) if trend else 1.0

    @property
    def hidden_slowdown(self) -> float:
        """The largest slowdown that a trend too slight to detect could cause."""
        is_hidden = self.pace.steady and not self.pace.trend and self._to_mid_night > 0
        return 1 + self.pace.steepest_trend * self._to_mid_night if is_hidden else 1.0

    @property
    def other_errors(self) -> float:
        """The relative error from run-to-run variation, the job's pace and the trend, together."""
        trend = self.pace.trend
        of_trend = trend.error * self._to_mid_night / self.trend_slowdown if trend else 0
        return math.hypot(min(BETWEEN_RUNS, self.pace.scatter.std()), self.job_error, of_trend)

    @property
    def _to_mid_night(self) -> float:
        """The records between the middle of the measured step and that of the night."""
        return self.records_since_the_pace + self.records / 2


@dataclass(frozen=True)
class Nights:
    """One value for each simulated night."""

    finish_s: Floats
    remainder: Floats
    capacity: Floats
    """Records that there was time for."""
    spent_s: dict[str, float]
    """Where the time went, on average."""


def simulate(job: JobModel) -> Nights:
    rng = np.random.default_rng(0)
    pace = job.pace
    mean_s = float(pace.at(job.lengths).mean()) * job.slowdown
    lanes = min(job.batch_size, job.records)
    # What we do not know about the pace, and what varies from one batch to the next.
    error = pace.relative_error(job.lengths) * np.clip(
        rng.standard_t(pace.degrees_of_freedom, NIGHTS), -6, 6
    )
    speed = np.exp(error + rng.normal(0, job.other_errors, NIGHTS))
    sampling_noise = np.exp(rng.normal(0, pace.scatter.std() / math.sqrt(job.records), NIGHTS))
    records_s = job.records * mean_s / lanes * speed * sampling_noise
    retries_s = records_s * pace.failure_rate / (1 - pace.failure_rate)
    verifying_s = np.zeros(NIGHTS)
    if job.verifying:
        verifying_s = job.verifying.seconds(job.records, records_s / job.records)
    work_s = records_s + retries_s + verifying_s
    drain_s = rng.choice(_drains(job, lanes, np.random.default_rng(0)), NIGHTS) * speed
    drain_s *= _shortening_of_the_drain(job, lanes, rng)
    files_s = job.output_s + job.handling_s * job.records
    overrun_s = (job.measured_start_s + files_s) * np.expm1(rng.normal(0, _BETWEEN_STARTS, NIGHTS))
    needed = work_s + drain_s + files_s + overrun_s

    # A stop loses the time spent on records in flight. Its mean is E[T^2] / 2E[T], for latency T.
    lost_s = mean_s * (float(np.mean(pace.scatter**2)) / 2 + job.redone_records / lanes)
    # A job reads its input before it starts an engine of its own.
    begins = max(job.ready_s + job.load_s, job.input_at_s + job.measured_start_s)
    finish, by_deadline, stops = _with_interruptions(job, needed, begins, lost_s, rng)

    usable_s = np.maximum(0, by_deadline - job.output_s - overrun_s)
    all_records_s = work_s + job.handling_s * job.records
    done = np.minimum(1, usable_s / all_records_s)
    left = np.ceil(job.records * (1 - _share_of_records(job, done)))
    # Late by less than the drain: what is left is a part of the last batch.
    draining = np.ceil(lanes * np.clip((needed - by_deadline) / mean_s, 0, 1))
    remainder = np.where(finish <= job.deadline_s, 0, np.maximum(1, np.maximum(left, draining)))
    waiting_s = float(stops.mean()) * job.restart_wait_s
    delay_s = float(np.mean(finish - needed)) - begins
    return Nights(
        finish_s=finish,
        remainder=np.minimum(job.records, remainder),
        capacity=np.maximum(0, usable_s - drain_s) * job.records / all_records_s,
        spent_s={
            "preparation": job.ready_s,
            "model load": job.load_s,
            "waiting for input": begins - job.ready_s - job.load_s,
            "records": float(records_s.mean()),
            "retries": float(retries_s.mean()),
            "verifying": float(verifying_s.mean()),
            "waiting for a machine": waiting_s,
            "recovery and redone work": max(0.0, delay_s - waiting_s) if stops.any() else 0.0,
            "drain": float(drain_s.mean()),
            "reading and writing files": files_s,
        },
    )


def _with_interruptions(
    job: JobModel, needed: Floats, begins: float, lost_s: float, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Each night's finish, its seconds of kept work by the deadline, and its interruptions."""
    if not job.interruptions_per_s:
        return begins + needed, np.full(NIGHTS, max(0.0, job.deadline_s - begins)), np.zeros(NIGHTS)
    finish = np.full(NIGHTS, np.inf)
    now = np.full(NIGHTS, begins)
    kept = np.zeros(NIGHTS)
    by_deadline = np.zeros(NIGHTS)
    stops = np.zeros(NIGHTS)
    reload_s = 0.0  # The first load is already in ``begins``.
    for _ in range(_MAX_INTERRUPTIONS):
        life = rng.exponential(1 / job.interruptions_per_s, NIGHTS)
        works_from = now + reload_s
        works_for = np.maximum(0, life - reload_s)
        ends = np.isinf(finish) & (kept + works_for >= needed)
        finish[ends] = (works_from + needed - kept)[ends]
        gained = np.maximum(0, works_for - lost_s)
        reaches_deadline = now + life >= job.deadline_s
        by_deadline += np.where(
            reaches_deadline, np.maximum(0, job.deadline_s - works_from), gained
        )
        kept += gained
        stops += np.isinf(finish)
        now = now + life + job.restart_wait_s
        reload_s = job.load_s
        if np.isfinite(finish).all() and now.min() >= job.deadline_s:
            break
    return finish, by_deadline, stops


def _drains(job: JobModel, lanes: int, rng: np.random.Generator) -> list[float]:
    """Simulate the last batches, and return how much longer than an even split each takes."""
    count = min(job.records, 4 * lanes + job.records % lanes)
    drains = []
    for _ in range(int(np.clip(_DRAIN_BUDGET // count, 8, 100))):
        lengths = rng.choice(job.lengths, count)
        if job.last_lengths is not None:
            known = job.last_lengths[-count:]
            lengths[-len(known) :] = known
        times = job.pace.at(lengths) * rng.choice(job.pace.scatter, count) * job.slowdown
        free_at = [0.0] * lanes
        for seconds in times.tolist():
            heapq.heapreplace(free_at, free_at[0] + seconds)
        drains.append(max(0.0, max(free_at) - times.sum() / lanes))
    return drains


def _shortening_of_the_drain(job: JobModel, lanes: int, rng: np.random.Generator) -> Floats:
    """An emptying engine speeds up. One drain was measured, so some nights trust it little."""
    pace = job.pace
    if pace.drain_s is None or pace.trend or job.job_slowdown > 1:
        return np.ones(NIGHTS)
    as_measured = replace(job, lengths=pace.lengths, last_lengths=None, replica_slowdown=1)
    simulated_s = float(np.median(_drains(as_measured, lanes, np.random.default_rng(0))))
    if not simulated_s or pace.scatter.std() < _ALL_ALIKE:
        return np.ones(NIGHTS)
    share = np.clip(pace.drain_s / simulated_s, _SHORTEST_DRAIN, 1)
    return np.asarray(share + (1 - share) * rng.random(NIGHTS) ** 3)


def _share_of_records(job: JobModel, share_of_work: Floats) -> Floats:
    """Convert a share of the work to a share of the records. Long records may be clustered."""
    if job.lengths_in_order is None:
        return share_of_work
    work = np.concatenate([[0], np.cumsum(job.pace.at(job.lengths_in_order))])
    return np.interp(share_of_work, work / work[-1], np.linspace(0, 1, len(work)))
