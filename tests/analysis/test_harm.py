import numpy
import pytest

from pytest_batchgpu.analysis.harm import Harm

LOOKS = range(20, 1500, 40)


def looks_at(differences):
    for count in LOOKS:
        values, counts = numpy.unique(differences[:count], return_counts=True)
        yield Harm(dict(zip(values.tolist(), counts.tolist(), strict=True)), is_paired=True)


@pytest.mark.parametrize("flips", [0.02, 0.2])
def test_a_p_value_stays_valid_however_often_it_is_looked_at(flips):
    rng = numpy.random.default_rng(0)
    runs = rng.choice([1, -1, 0], (400, LOOKS.stop), p=[flips / 2, flips / 2, 1 - flips])
    alarms = [any(harm.p_value(0) <= 0.05 for harm in looks_at(run)) for run in runs]
    by_single_looks = [any(harm.chance(0) <= 0.05 for harm in looks_at(run)) for run in runs]
    assert numpy.mean(alarms) <= 0.05 < numpy.mean(by_single_looks)


def test_so_does_the_bound():
    runs = numpy.random.default_rng(0).choice([1, -1, 0], (150, LOOKS.stop), p=[0.05, 0.02, 0.93])
    assert numpy.mean([min(harm.most() for harm in looks_at(run)) < 0.03 for run in runs]) <= 0.05


@pytest.mark.parametrize(("records", "bound"), [(500, 0.01), (1000, 0.005), (5000, 0.001)])
def test_how_many_clean_records_show_a_low_rate(records, bound):
    assert 3 / records < Harm.among(0, records).most() <= bound


def test_repeats_add_no_records():
    once = Harm.paired((n, n < 5) for n in range(50))
    assert Harm.paired((n % 50, n % 50 < 5) for n in range(500)) == once
    assert Harm.among(50, 500, records=50).p_value(0.01) == Harm.among(5, 50).p_value(0.01)


def test_one_case_disproves_a_rate_of_zero():
    assert (Harm.among(1, 10**6).p_value(0), Harm.among(0, 10).p_value(0)) == (0, 1)
