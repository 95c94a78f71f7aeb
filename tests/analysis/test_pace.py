"""The steady pace, and the climb to the best batch size."""

import heapq
import itertools
import random

import pytest

from pytest_batchgpu.analysis.steady import steady_pace
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.tuning import Pace
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.tune.sweep import climb


def step_of(times, size):
    free_at, outcomes = [0.0] * size, []
    for number, seconds in enumerate(times):
        ended_s = free_at[0] + seconds
        heapq.heapreplace(free_at, ended_s)
        figures = {"latency_s": seconds, "ended_s": ended_s, "output_tokens": round(100 * seconds)}
        outcomes.append(Outcome(stage=1, step="soak", id=str(number), correct=None, **figures))
    ids, timing = (
        [each.id for each in outcomes],
        {"elapsed_s": max(free_at), "peak_in_flight": size},
    )
    return Step(name="soak", batch_size=size, ids=ids, outcomes=outcomes, **timing)


@pytest.mark.parametrize("records", [200, 230, 400])
def test_records_that_finish_in_bursts_give_the_exact_pace(records):
    assert steady_pace(step_of([2.0] * records, 50), Limits()).records_per_s == pytest.approx(25)


def test_with_a_long_tail_the_pace_is_unbiased_and_copies_seldom_beat_each_other():
    rng = random.Random(0)
    steps = [step_of([rng.gammavariate(2, 0.5) for _ in range(384)], 64) for _ in range(300)]
    paces = [steady_pace(step, Limits()) for step in steps]
    assert sum(pace.records_per_s for pace in paces) / 300 == pytest.approx(64, rel=0.02)
    assert max(384 / step.elapsed_s for step in steps) < 58  # With the drain, every one is low.
    assert sum(one.beats(other) for one, other in itertools.pairwise(paces)) <= 9


@pytest.mark.parametrize(
    ("engine", "best", "trials"),
    [
        (lambda size: {"records_per_s": min(size, 128)}, 128, [64, 128, 256]),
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
