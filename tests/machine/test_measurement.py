import pytest

from pytest_batchgpu.engines.devices import uses_local_gpus
from pytest_batchgpu.evidence.samples import GpuReading, Sample
from pytest_batchgpu.machine.measurement import MAX_KEPT, Measurement
from pytest_batchgpu.settings.schema import Settings


def measure(*trace):
    measurement = Measurement()
    for t, phase, fields in trace:
        measurement.add(Sample(t=t, phase=phase, engines=1, gpus=[GpuReading(uuid="a", **fields)]))
    return measurement


def test_a_trace_gives_the_shares_computed_by_hand():
    """4 s loading, 1 s at 90%, 3 s at 60% and throttled, 2 s at 50%."""
    usage = measure(
        (0, "idle", {"utilization": 0, "throttles": [], "energy_j": 100}),
        (4, "loading", {"utilization": 0.1, "throttles": [], "energy_j": 200}),
        (5, "computing", {"utilization": 0.9, "throttles": [], "energy_j": 300}),
        (8, "computing", {"utilization": 0.6, "throttles": ["thermal"], "energy_j": 500}),
        (10, "idle", {"utilization": 0.5, "throttles": [], "energy_j": 550}),
    ).summary
    assert usage.mean_utilization == pytest.approx((0.4 + 0.9 + 1.8 + 1.0) / 10)
    assert (usage.computing_share, usage.idle_share, usage.throttled_share) == (0.4, 0.2, 0.3)
    assert (usage.energy_j, usage.peak_vram_bytes) == (450, None)


def test_an_energy_counter_that_has_not_moved_is_not_zero_joules():
    assert measure(*((t, "idle", {"energy_j": 7}) for t in (0, 0.5))).summary.energy_j is None
    assert (
        measure(*((t, "idle", {"energy_j": 7, "power_w": 60}) for t in (0, 0.5))).summary.energy_j
        == 30
    )


def test_a_peak_from_a_reading_that_went_away_is_unavailable():
    trace = [(t, "computing", {"memory_bytes": 5 if t < 5 else None}) for t in range(10)]
    assert measure(*trace).summary.peak_vram_bytes is None


def test_eight_hours_of_samples_are_thinned_without_losing_a_spike():
    measurement = measure(
        *((n / 10, "computing", {"memory_bytes": 9 if n == 100_001 else 1}) for n in range(288_000))
    )
    assert MAX_KEPT / 2 <= len(measurement.samples) <= MAX_KEPT
    assert (measurement.summary.samples, measurement.summary.peak_vram_bytes) == (288_000, 9)


@pytest.mark.parametrize(
    ("host", "local"),
    [("localhost", True), ("[::1]", True), ("gpu-7.example", False), ("192.0.2.1", False)],
)
def test_only_a_loopback_url_uses_this_machines_gpus(host, local):
    assert uses_local_gpus(Settings(url=f"http://{host}:8000")) == local
