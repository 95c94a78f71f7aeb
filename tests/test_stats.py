import math

import numpy
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pytest_batchgpu import stats


@given(st.integers(0, 3000), st.integers(1, 3000), st.floats(0.001, 0.999))
def test_the_binomial_tail_agrees_with_scipy(hits, misses, p):
    expected = scipy.stats.binom.sf(hits - 1, hits + misses, p)
    assert stats.at_least(hits, hits + misses, p) == pytest.approx(expected, rel=1e-7, abs=1e-250)


@given(st.integers(0, 3000), st.integers(1, 3000), st.sampled_from([0.95, 0.99]))
def test_the_interval_agrees_with_scipy(right, wrong, confidence):
    expected = scipy.stats.binomtest(right, right + wrong).proportion_ci(confidence, "wilson")
    assert stats.wilson(right, right + wrong, confidence) == pytest.approx(
        tuple(expected), abs=1e-12
    )


@given(st.lists(st.floats(0, 100) | st.just(math.inf), min_size=1), st.sampled_from([50, 95, 99]))
def test_percentiles_are_by_nearest_rank(values, percent):
    assert stats.percentile(values, percent) == numpy.percentile(
        values, percent, method="inverted_cdf"
    )


@given(st.integers(2, 2000), st.sampled_from([95, 99]))
def test_a_percentiles_floor_agrees_with_scipy(n, percent):
    values = list(range(1, n + 1))
    test = scipy.stats.quantile_test(values, p=percent / 100, alternative="greater")
    assert stats.percentile_floor(values, percent) == test.confidence_interval(0.99).low


@given(st.integers(0, 300), st.integers(1, 300), st.integers(0, 300), st.integers(1, 300))
def test_fishers_test_agrees_with_scipy(good, bad, others_good, others_bad):
    expected = scipy.stats.fisher_exact([[good, bad], [others_good, others_bad]], "less").pvalue
    found = stats.fisher(good, good + bad, others_good, others_good + others_bad)
    assert found == pytest.approx(expected, rel=1e-8, abs=1e-300)
