"""The window gate, on an engine whose true pace is known: 10 at once, a second each."""

import heapq
import math
import random
import statistics
from dataclasses import replace
from datetime import UTC, datetime

import numpy
import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.analysis.trend import find_trend
from pytest_batchgpu.checks.gates.window import forecast_of
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.lengths import Lengths
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.trials import Ids, Resume, StopEvidence, Trial
from pytest_batchgpu.forecast.model import job_model
from pytest_batchgpu.forecast.simulation import simulate
from pytest_batchgpu.settings.schema import Window
from pytest_batchgpu.settings.sources import override
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.settings.window import night_of
from tests.evidence import last_stage
from tests.support import stages

NIGHT = {"start": "22:00", "end": "06:00", "timezone": "Europe/Berlin"}
OWN_JOB = {"command": "job {input} {output} {url}"}


def measured(window, fields=lambda n: {}, records=400, feed="continuous", job=OWN_JOB):
    stage = last_stage(
        lambda _, n: fields(n), stage=stages((records, 10)), window=window, feed=feed, job=job
    )
    free_at = [0.0] * 10
    for number, outcome in enumerate(stage.main.outcomes):
        if feed == "waves" and number % 10 == 0:
            free_at = [max(free_at)] * 10
        outcome.started_s = free_at[0]
        outcome.ended_s = free_at[0] + (outcome.latency_s or 1)
        heapq.heapreplace(free_at, outcome.ended_s)
    stage.main.elapsed_s = max(free_at)
    return stage


def with_a_job(stage, *, redone=0, working_s=36.0, builtin=True):
    stop = StopEvidence(
        stop="kill@after:360",
        at_s=40,
        working_s=working_s,
        restarted_s=40,
        recovery_s=0,
        finished=360,
        redone=redone,
    )
    faults = dict.fromkeys(
        ["missing", "duplicated", "unexpected", "failed", "misfiled", "vanished"], Ids()
    )
    trial = Trial(
        schedule=stop.stop,
        live=True,
        records=400,
        elapsed_s=45,
        stops=[stop],
        failure=None,
        torn=0,
        calls=400,
        repeated_calls=0,
        **faults,
    )
    stage.saved.resume = Resume(builtin_job=builtin, batch_size=10, trials=[trial], traced=True)
    return stage


def test_a_forecast_worked_out_by_hand():
    window = {
        "duration": "2h",
        "records": 36_005,
        "preparation": "10m",
        "model_load": "2m",
        "handback": "5m",
        "price_per_hour": 3,
    }
    stage = measured(window, lambda n: {"correct": n % 2 == 0})
    found = forecast_of(stage)
    assert found.forecast_s == pytest.approx({"p50": 720 + 3601, "p95": 720 + 3601})
    assert (found.chance, found.expected_remainder, found.deadline_s) == (1, 0, 6900)
    assert found.most_records == pytest.approx((6900 - 720) * 10, rel=0.002)
    assert sum(found.spent_s.values()) == pytest.approx(4321 + 300)
    cost = found.cost["on demand"]
    assert (cost.per_batch, cost.per_1000_correct) == pytest.approx(
        (3 * 4621 / 3600, 3 * 4621 / 3600 / 18.0025)
    )
    assert checks.window(stage).verdict == "pass"


def test_our_own_job_needs_time_to_verify_its_rows():
    window = {"duration": "2010s", "records": 20_000}
    assert checks.window(measured(window)).verdict == "pass"
    stage = measured(window, job={})
    assert checks.window(stage).verdict == "fail"
    sample = 20_000 * (1 - 0.025 ** (1 / 201))  # Misses 201 bad rows one time in 40.
    canaries = 200
    assert forecast_of(stage).spent_s["verifying"] == pytest.approx((sample + canaries) / 10, 0.01)

    stage.main.scores = [Scored.of(str(n), [0.0], by_logprobs=False) for n in range(100)]
    stage.saved.scoring_s = 50
    with_scores = (sample + canaries) / 10 + sample / 2
    assert forecast_of(stage).spent_s["verifying"] == pytest.approx(with_scores, 0.01)


def test_a_batch_that_does_not_fit_says_what_would_and_that_does():
    def scattered(n):
        return {"latency_s": random.Random(n).uniform(0.2, 1.8)}

    stage = measured(
        {"duration": "1h", "records": 40_000, "extension_owner": "the platform team"}, scattered
    )
    verdict, most = checks.window(stage), forecast_of(stage).most_records
    assert verdict.failed
    assert f"send at most {most:,} records" in verdict.message
    assert "the platform team owns an extension" in verdict.message
    assert not checks.window(measured({"duration": "1h", "records": most}, scattered)).failed
    assert checks.window(
        measured({"duration": "1h", "records": round(most * 1.02)}, scattered)
    ).failed
    assert not checks.window(
        measured({"duration": "1h", "records": 40_000, "max_remainder": "20%"}, scattered)
    ).failed


def test_the_95th_percentile_covers_the_truth_despite_sampling_error():
    covered, medians = 0, []
    for seed in range(100):
        rng = random.Random(seed)
        stage = measured(
            {"duration": "9h", "records": 100_000},
            lambda _, rng=rng: {"latency_s": rng.lognormvariate(-0.125, 0.5)},
        )
        times = forecast_of(stage).forecast_s
        covered += times["p95"] >= 10_000
        medians.append(times["p50"])
    assert covered >= 92
    assert sum(medians) / 100 == pytest.approx(10_000, rel=0.02)


def test_a_drain_that_runs_fast_does_not_flatter_the_pace():
    stage = measured(
        {"duration": "9h", "records": 10_000},
        lambda n: {"latency_s": 1.0 if n < 10 else 0.5},
        records=15,
    )
    assert forecast_of(stage).forecast_s["p50"] == pytest.approx(1000, rel=0.03)
    assert any("fill and drain" in claim for claim in checks.window(stage).unproven)


def test_waves_wait_for_their_slowest_record():
    stage = measured(
        {"duration": "9h", "records": 10_000},
        lambda n: {"latency_s": 1 if n % 10 else 5},
        feed="waves",
    )
    assert forecast_of(stage).forecast_s["p50"] == pytest.approx(5000, rel=0.03)


def test_an_engine_that_slows_down_is_forecast_at_its_later_pace():
    stage = measured({"duration": "9h", "records": 10_000}, lambda n: {"latency_s": 1 + n / 400})
    assert forecast_of(stage).forecast_s["p50"] > 1750


def test_failed_requests_are_retried():
    stage = measured(
        {"duration": "9h", "records": 10_000},
        lambda n: {} if n % 5 else {"error": "x", "latency_s": None},
    )
    assert forecast_of(stage).spent_s["retries"] == pytest.approx(250, rel=0.01)


def test_interruptions_agree_with_the_closed_form():
    """A life of mean 1/r keeps exp(-r c)/r seconds of work, where c is the load and the loss."""
    window = {
        "duration": "20h",
        "records": 360_000,
        "model_load": "2m",
        "interruptions_per_hour": 2,
        "restart_wait": "5m",
        "price_per_hour": 3,
        "spot_price_per_hour": 1,
    }
    assert "no job has been shown to resume" in checks.window(measured(window)).message
    found = forecast_of(with_a_job(measured(window), redone=20))
    lives = 36_000 / (1800 * math.exp(-(120 + 2 + 0.5) / 1800))
    assert found.forecast_s["p50"] == pytest.approx(lives * (1800 + 300), rel=0.01)
    assert found.forecast_s["p95"] > 1.04 * found.forecast_s["p50"]
    assert found.cost["on demand"].per_batch == pytest.approx(3 * 36_120 / 3600, rel=0.001)
    assert found.cost["spot"].per_batch == pytest.approx(lives * 2100 / 3600, rel=0.01)


def test_interruptions_faster_than_the_load_never_finish():
    window = {"duration": "8h", "records": 10**5, "model_load": "30m", "interruptions_per_hour": 60}
    assert "faster than the job recovers" in checks.window(with_a_job(measured(window))).message


def test_a_users_job_that_cannot_keep_the_engine_full_sets_the_pace():
    window = {"duration": "1h", "records": 20_000}
    assert not checks.window(with_a_job(measured(window), builtin=False)).failed
    verdict = checks.window(with_a_job(measured(window), builtin=False, working_s=360))
    assert verdict.failed
    assert "10.0 times slower" in verdict.message


def by_length(n):
    return {"prompt_chars": 1000, "latency_s": 10.0} if n % 4 == 0 else {}


def test_the_real_inputs_lengths_and_order_count():
    remainders = []
    for lengths in ([100] * 5000 + [1000] * 5000, [1000] * 5000 + [100] * 5000):
        stage = measured({"duration": "5000s", "input": "real.jsonl"}, by_length)
        stage.run.real_input = Lengths.of(lengths, 10)
        assert forecast_of(stage).forecast_s["p50"] == pytest.approx(5500, rel=0.01)
        remainders.append(forecast_of(stage).expected_remainder)
    assert remainders == pytest.approx([500, 5000], rel=0.03)


@pytest.mark.parametrize("lengths", [[100] * 999 + [5000], [10] * 1000], ids=["longer", "shorter"])
def test_lengths_outside_those_measured_fail(lengths):
    stage = measured({"duration": "9h", "input": "real.jsonl"}, by_length)
    stage.run.real_input = Lengths.of(lengths, 10)
    assert checks.window(stage).message.startswith(
        "The real input's lengths lie outside those measured"
    )


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"input_cutoff": "12:00"}, None),
        ({"input_cutoff": "02:00"}, None),
        ({"input_cutoff": "05:30"}, "The input arrives too late"),
        ({"input_cutoff": "07:00"}, "The input arrives too late"),
        ({"auto_restart": False}, "nobody is there at 22:00"),
        ({"auto_restart": False, "staffed_hours": "9am-10:30pm"}, "nobody is there at 22:30"),
        ({"auto_restart": False, "staffed_hours": "09:00-12:00, 21:00-01:00"}, None),
    ],
)
def test_the_input_and_the_people_have_to_be_there(more, why):
    verdict = checks.window(measured(NIGHT | {"records": 36_000} | more))
    assert verdict.failed == (why is not None)
    assert (why or "chance of finishing is 100") in verdict.message


@pytest.mark.parametrize(
    ("date", "hours"), [("2027-01-04", 8), ("2027-03-27", 7), ("2027-10-30", 9)]
)
def test_windows_cross_midnight_and_clock_changes(date, hours):
    assert night_of(Window(**NIGHT, date=date), datetime.now(UTC)).length_s == hours * 3600


def test_a_pass_warns_of_the_short_night_in_spring():
    verdict = checks.window(measured(NIGHT | {"records": 270_000}))
    assert not verdict.failed
    assert any("2027-03-27" in claim for claim in verdict.unproven)


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"records": 1}, "start and end, or a duration"),
        ({"duration": "1h"}, "size of the batch"),
        ({"start": "22:00", "end": "06:00", "records": 1}, "needs window.timezone"),
        (NIGHT | {"records": 1, "timezone": "Mars/Base"}, "no timezone"),
        (NIGHT | {"records": 1, "end": "25:00"}, "window.end has no time of day"),
        (NIGHT | {"records": 1, "max_remainder": "some"}, "max_remainder"),
        ({"duration": "1h", "records": 1, "input_cutoff": "22:00"}, "as an offset"),
    ],
)
def test_a_wrong_window_is_refused(window, message):
    with pytest.raises(InputError, match=message):
        validate({"window": window})


def test_a_steady_slowdown_is_carried_through_the_night():
    """The running server has answered 400 records when the night's 10,000 begin."""
    stage = measured({"duration": "9h", "records": 10_000}, lambda n: {"latency_s": 1 + n / 4000})
    found = forecast_of(stage)
    assert found.forecast_s["p50"] == pytest.approx(1000 * (1 + 5400 / 4000), rel=0.02)
    assert "kept slowing" in checks.window(stage).message
    for records, fits in [(found.most_records, True), (found.most_records + 500, False)]:
        stage.run.settings = override(stage.run.settings, [f"window.records={records}"])
        assert checks.window(stage).failed != fits


@pytest.mark.parametrize(("engine", "is_listed"), [("vllm", False), ("vllm-serve", True)])
def test_streaming_is_listed_only_for_an_engine_that_streams(engine, is_listed):
    stage = measured({"duration": "9h", "records": 1000}, lambda n: {"ttft_s": 0.1})
    stage.run.settings = override(stage.run.settings, [f"engine={engine}"])
    assert any("a stage streams" in claim for claim in checks.window(stage).unproven) == is_listed


def test_neither_noise_nor_a_warm_up_is_a_trend():
    window = {"duration": "9h", "records": 100_000}
    warming = measured(window, lambda n: {"latency_s": min(1, 0.8 + n / 500)})
    assert forecast_of(warming).forecast_s["p50"] == pytest.approx(10_000, rel=0.03)
    rng = numpy.random.default_rng(0)
    noisy = [rng.lognormal(-0.125, 0.5, 10 * blocks) for blocks in [4, 6, 12, 40] * 500]
    assert sum(each.is_sure for times in noisy if (each := find_trend(times, 10))) <= 10


@pytest.mark.parametrize(("duration", "is_listed"), [("20m", True), ("9h", False)])
def test_a_slowdown_that_noise_could_hide_is_listed_if_it_would_overrun(duration, is_listed):
    times = numpy.random.default_rng(0).lognormal(-0.125, 0.5, 400) * numpy.linspace(1, 1.03, 400)
    stage = measured({"duration": duration, "records": 10_000}, lambda n: {"latency_s": times[n]})
    verdict = checks.window(stage)
    assert not verdict.failed
    assert "kept slowing" not in verdict.message
    assert any("keeps its pace all night" in claim for claim in verdict.unproven) == is_listed


def test_noise_in_the_second_half_seldom_passes_a_trend_off_as_a_warm_up():
    rng, rising = numpy.random.default_rng(0), numpy.linspace(0.87, 1.13, 120)
    found = [find_trend(rising + rng.normal(0, 0.14, 120), 10) for _ in range(1000)]
    assert sum(each is None or each.levels_off for each in found) <= 40


def test_a_trend_shows_through_the_noise_of_the_answers_lengths():
    written = numpy.random.default_rng(0).lognormal(3, 0.9, 120)
    times = written * numpy.linspace(1, 1.1, 120)
    times /= times.mean()
    assert not ((alone := find_trend(times, 10)) and alone.is_sure)
    trend = find_trend(times, 10, written)
    assert (trend.is_sure, trend.per_record) == (True, pytest.approx(0.1 / 120, rel=0.2))


def soak_of_varied_records(seed, rise):
    """Its prompts vary in length, to no effect. Its answers vary widely, and set the time."""
    rng = random.Random(seed)

    def fields(n):
        written = 1 + round(rng.lognormvariate(3.5, 0.9))
        return {
            "prompt_chars": round(rng.lognormvariate(6, 0.5)),
            "output_tokens": written,
            "latency_s": written * (1 + rise * n / 200) * rng.gauss(1, 0.05) / 50,
        }

    return measured({"duration": "9h", "records": 800}, fields, records=200).main


@pytest.mark.parametrize(("rise", "least", "most"), [(0.25, 90, 100), (0, 0, 2)])
def test_a_trend_shows_through_the_grouping_by_prompt_length(rise, least, most):
    paces = [measure_pace(soak_of_varied_records(seed, rise), waves=False) for seed in range(100)]
    assert least <= sum(pace.trend is not None for pace in paces) <= most


def test_an_engine_of_the_jobs_own_starts_only_once_the_input_is_there():
    stage = measured({"duration": "9h", "records": 1000, "input_cutoff": "+1h"})
    running = forecast_of(stage).forecast_s["p50"]
    stage.run.start_s = 600
    assert forecast_of(stage).forecast_s["p50"] == pytest.approx(running + 600, rel=0.01)


def test_time_spent_on_files_leaves_records_unfinished_too():
    """Each record takes 0.1 s of the engine, and as long again to read and write."""
    stage = measured({"duration": "1000s", "records": 10_000})
    window = stage.run.settings.window
    job = job_model(stage, stage.main, window, night_of(window, stage.run.began))
    nights = simulate(replace(job, handling_s=0.1, output_s=0))
    assert statistics.median(nights.remainder) == pytest.approx(5000, rel=0.03)
