"""The steady pace, and the climb to the best batch size."""

import heapq
import itertools
import random

import pytest

from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.analysis.settling import Goal, Settling
from pytest_batchgpu.evidence.tuning import Pace
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.tune.sweep import climb, pace_of
from tests.evidence import finished_step, last_stage, outcome


def step_of(times, size, held=None, pause_s=0):
    """The engine runs ``held`` at once. A lane waits for ``pause_s`` before its next request."""
    lanes, slots, outcomes = [0.0] * size, [0.0] * (held or size), []
    for number, seconds in enumerate(times):
        started_s = lanes[0]
        ended_s = max(started_s, slots[0]) + seconds
        heapq.heapreplace(lanes, ended_s + pause_s)
        heapq.heapreplace(slots, ended_s)
        timing = {"started_s": started_s, "ended_s": ended_s, "latency_s": ended_s - started_s}
        outcomes.append(outcome(number, output_tokens=round(100 * seconds), **timing))
    step = finished_step("soak", size, outcomes)
    step.elapsed_s = max(slots)
    return step


@pytest.mark.parametrize("records", [200, 230, 400])
def test_records_that_finish_in_bursts_give_the_exact_pace(records):
    assert pace_of(step_of([2.0] * records, 50), Settings()).records_per_s == pytest.approx(25)


@pytest.mark.parametrize("held", [64, 24])
def test_with_a_long_tail_the_pace_is_unbiased_and_copies_seldom_beat_each_other(held):
    rng = random.Random(0)
    steps = [step_of([rng.gammavariate(2, 0.5) for _ in range(384)], 64, held) for _ in range(300)]
    paces = [pace_of(step, Settings()) for step in steps]
    assert sum(pace.records_per_s for pace in paces) / 300 == pytest.approx(held, rel=0.02)
    assert sum(384 / step.elapsed_s for step in steps) / 300 < 0.92 * held  # With the drain.
    assert sum(one.beats(other) for one, other in itertools.pairwise(paces)) <= 9


def test_a_harness_that_cannot_keep_the_batch_full_does_not_pass_for_a_fast_engine():
    step = step_of([1.0] * 2000, 10, pause_s=3)
    assert pace_of(step, Settings()).records_per_s == pytest.approx(2.5, rel=0.02)


@pytest.mark.parametrize("batches", [1, 5])
@pytest.mark.parametrize("seed", range(5))
def test_a_step_that_has_been_measured_enough_has_a_steady_pace_in_the_end(batches, seed):
    rng = random.Random(seed)
    times = [rng.gammavariate(2, 0.5) for _ in range(1000)]
    endless = step_of(times, 32).outcomes
    running = step_of(times[:1], 32)
    running.finished = False
    settling = Settling(running, Goal(batches), waves=False)
    for sent, coming in enumerate(endless):
        running.ids = [each.id for each in endless[:sent]]
        ended = (each for each in endless[:sent] if each.ended_s < coming.started_s)
        running.outcomes = sorted(ended, key=lambda each: each.ended_s)
        if settling.is_over():
            break
    pace = measure_pace(step_of(times[:sent], 32), waves=False)
    assert pace.steady
    assert batches <= pace.blocks <= batches + 2


@pytest.mark.parametrize(
    ("engine", "best", "trials"),
    [
        (lambda size: {"records_per_s": min(size, 128)}, 128, [64, 128, 256]),
        (lambda size: {"records_per_s": min(size, 20)}, 32, [64]),
        (lambda size: {"records_per_s": size}, 500, [64, 128, 256, 500]),
        (lambda size: {"records_per_s": size, "limited_by": "unknown"}, 500, [64, 128, 256, 500]),
        (lambda size: {"records_per_s": size if size <= 8 else 64 / size}, 8, [64, 16, 8, 4]),
        (lambda size: {"records_per_s": size, "in_limits": size <= 64}, 64, [64, 128]),
        (lambda size: {"records_per_s": size, "p99_s": size, "in_limits": size < 9}, 8, [16, 8, 4]),
        (lambda size: {"records_per_s": 9, "held": 9, "limited_by": "kv_cache"}, 32, []),
        (lambda size: {"records_per_s": 9, "held": 9, "limited_by": "max_num_seqs"}, 9, [9]),
    ],
)
def test_the_climb_ends_at_the_best_size_within_the_limits(engine, best, trials):
    tried = []

    def measure(size):
        tried.append(size)
        return Pace(**{"batch_size": size, "error": 0.02, "held": size} | engine(size))

    assert climb(measure(32), measure, 500).batch_size == best
    assert tried[1:] == trials


@pytest.mark.parametrize(("limit", "in_limits"), [(1, False), (3, True)])
def test_a_sweep_goes_by_every_limit_of_the_latency_gate(limit, in_limits):
    stage = last_stage(lambda *_: {"ttft_s": 2, "latency_s": 4}, gates={"max_ttft_p95": limit})
    assert pace_of(stage.main, stage.run.settings).in_limits == in_limits
