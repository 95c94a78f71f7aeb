import random

import numpy
import pytest

from pytest_batchgpu.analysis.sample import chance_needed, most_missed, reach_of, worst_stretch


@pytest.mark.parametrize("bad", [205, 230, 300])
def test_a_sample_that_grows_with_each_catch_seldom_passes_too_many_bad_rows(bad):
    """Of 20,000 rows, 200 may stay bad. The sample stops growing at a sixth of them."""
    rng = numpy.random.default_rng(0)
    false_passes = 0
    for _ in range(1000):
        keys = rng.random(bad)
        caught = 0
        while (more := int((keys < chance_needed(caught, 200)).sum())) > caught:
            caught = more
        false_passes += chance_needed(caught, 200) < 1 / 6 and bad - caught > 200
    assert false_passes <= 50


def test_the_bound_is_the_margin_at_the_share_that_is_needed_and_nothing_at_all_rows():
    assert most_missed(3, chance_needed(3, 200), 20_000) == 200
    assert (most_missed(3, 1, 50), most_missed(0, 0, 50)) == (0, 50)


@pytest.mark.parametrize("rate", [0.2, 0.5, 1])
def test_the_suspect_stretch_reaches_back_past_the_onset(rate):
    for seed in range(100):
        rng = random.Random(seed)
        flags = [rng.random() < 0.01 for _ in range(300)]
        while not (stretch := worst_stretch(flags, 0.02, 500)) or stretch.chance > 0.005:
            flags.append(rng.random() < rate)
        before, after = reach_of(stretch, flags)
        assert ((before or 0) < 300 < len(flags), after) == (True, None)


def test_healthy_checks_seldom_hold_a_stretch():
    rng = numpy.random.default_rng(0)
    found = [worst_stretch(list(rng.random(500) < 0.02), 0.02, 500) for _ in range(1000)]
    assert sum(bool(each) and each.chance < 0.005 for each in found) <= 5
