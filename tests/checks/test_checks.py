"""The edges of each rule, on made-up evidence."""

import random

import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.checks.conclusion import conclude, judge_again
from pytest_batchgpu.checks.pairs import pair_up
from pytest_batchgpu.checks.table import built_in_gates
from pytest_batchgpu.evidence.samples import Usage
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.summary import baseline_of
from tests.checks.simulation import share_passed, with_gold
from tests.evidence import add_step, last_stage, make_run, outcome
from tests.support import stages

ONE = stages((100, 10))


def test_healthy_runs_fail_at_most_once_in_a_hundred():
    assert share_passed(lambda seed: with_gold(seed, flips=0.04), 300) >= 0.99


def test_a_three_point_drop_seldom_passes_stage_3():
    assert share_passed(lambda seed: with_gold(seed, flips=0.04, drop=0.03), 100) <= 0.1


@pytest.mark.parametrize("name", built_in_gates())
def test_no_gate_passes_without_evidence(name):
    stage = last_stage(stage=ONE)
    stage.run.stages.clear()
    verdict = getattr(checks, name)(stage)
    assert (verdict.name, verdict.verdict) == (name, "fail")


def test_a_stage_that_never_ran_fails_even_when_the_limits_are_relaxed():
    run = make_run(stage=stages((10, 2), (10, 5)))
    del run.stages[1]
    assert conclude(run, SessionRecord(), judge_again(run, SessionRecord())).verdict == "fail"


def test_a_stage_that_was_cut_short_fails_even_if_no_gate_that_ran_says_so():
    stage = last_stage(stage=ONE)
    stage.saved.failure = "The engine died."
    found = conclude(stage.run, SessionRecord(), [checks.accuracy(stage)])
    assert (found.verdict, found.largest_batch_size) == ("fail", None)


@pytest.mark.parametrize(
    ("limit", "through", "verdict"),
    [(0.1, 2, "pass"), (0.1, 1, "inconclusive"), (0.04, 2, "inconclusive"), (0.01, 2, "fail")],
)
def test_a_small_step_that_misses_a_share_may_wait_for_a_larger_one(limit, through, verdict):
    run = make_run(
        lambda _, n: {"finish_reason": "length"} if n < 7 else {},
        through=through,
        gates={"max_truncated": limit},
    )
    assert checks.truncation(StageEvidence(run, 1)).verdict == verdict


@pytest.mark.parametrize(
    ("check", "fault", "setting"),
    [
        (checks.truncation, {"finish_reason": "length"}, "max_truncated"),
        (checks.errors, {"error": "boom", "latency_s": None}, "max_error_rate"),
    ],
)
@pytest.mark.parametrize(("rate", "least", "most"), [(0.07, 0, 0.02), (0.3, 0.9, 1)])
def test_a_step_of_50_is_not_failed_by_chance(check, fault, setting, rate, least, most):
    chance = random.Random(0)

    def fields(*_):
        return fault if chance.random() < rate else {}

    runs = (make_run(fields, through=2, gates={setting: 0.1}) for _ in range(300))
    steps = (StageEvidence(run, 1) for run in runs)
    assert least <= sum(check(stage).failed for stage in steps) / 300 <= most


def test_one_error_in_a_small_step_misses_a_limit_of_zero():
    stage = last_stage(lambda _, n: {"error": "boom"} if n == 0 else {}, through=1)
    assert checks.errors(stage).failed


@pytest.mark.parametrize(("before", "verdict"), [(range(0), "fail"), (range(8, 48), "pass")])
def test_answers_that_are_cut_off_only_in_a_larger_batch(before, verdict):
    def fields(step, n):
        cut = range(40) if step.batch_size == 50 else before
        return {"finish_reason": "length"} if n in cut else {}

    stage = last_stage(fields, stage=stages((500, 10), (500, 50)), gates={"max_truncated": 0.1})
    found = checks.truncation(stage)
    assert (found.verdict, "from 100.0% to 92.0%" in found.message) == (verdict, not before)


@pytest.mark.parametrize(
    ("quick", "text", "verdict"),
    [(100, 1, "fail"), (30, 1, "fail"), (10, 1, "pass"), (100, 2, "pass")],
    ids=["all", "a third", "the first few", "other words"],
)
def test_far_faster_answers_are_replays_only_if_they_are_many_and_the_same(quick, text, verdict):
    def fields(step, n):
        replayed = step.batch_size == 50 and n < quick
        return {"latency_s": 0.01, "text_hash": text} if replayed else {"text_hash": 1}

    assert checks.origin(last_stage(fields, stage=stages((100, 10), (100, 50)))).verdict == verdict


def test_a_right_count_with_a_copy_and_a_loss_fails():
    stage = last_stage(stage=ONE)
    stage.main.outcomes[7:9] = [outcome(6), outcome("stray")]
    assert (
        checks.records(stage).message
        == "2 missing: id 7, 8.\n1 duplicated: id 6.\n1 unexpected: id stray."
    )


@pytest.mark.parametrize(
    ("plan", "through", "verdict"),
    [
        (stages((50, 10), (60, 20)), 2, "pass"),
        (stages((50, 10), (60, 20)), 1, "inconclusive"),
        (stages((50, 10), (50, 20)), 2, "inconclusive"),
        (stages((500, 10), (600, 20)), 2, "inconclusive"),
        (stages((20_000, 10)), 1, "fail"),
    ],
    ids=["a later stage has more", "it is not run", "it has no more", "500 records", "proof"],
)
def test_when_the_measured_accuracy_itself_must_reach_the_floor(plan, through, verdict):
    run = make_run(
        lambda _, n: {"correct": n % 5 > 0},
        stage=plan,
        through=through,
        gates={"min_accuracy": 0.82},
    )
    found = checks.accuracy(StageEvidence(run, 1))
    assert (found.verdict, found.observed) == (verdict, 0.8)
    assert ("records would settle it" in found.message) == (verdict == "inconclusive")


def test_without_gold_answers_accuracy_is_skipped_unless_it_was_asked_for():
    for gates, verdict in (({}, "skip"), ({"min_accuracy": 0.5}, "fail")):
        stage = last_stage(lambda *_: {"correct": None}, stage=ONE, gates=gates)
        stage.run.has_gold = False
        assert checks.accuracy(stage).verdict == verdict


def test_each_record_is_paired_at_the_smallest_batch_size_that_it_ran_at():
    stage = last_stage()
    sizes = {pair.after.id: pair.batch_size for pair in pair_up(stage, stage.main)}
    assert (len(sizes), sizes["49"], sizes["50"], sizes["1318"]) == (1319, 10, 50, 50)


@pytest.mark.parametrize(
    ("usual", "slow", "verdict"),
    [
        (0.5, {"latency_s": 6}, "fail"),
        (0.5, {"latency_s": 4}, "pass"),
        (0.01, {"latency_s": 0.9}, "pass"),
        (0.5, {"latency_s": 20, "output_chars": 3000}, "pass"),
        (0.5, {"latency_s": 20, "output_chars": 200}, "fail"),
        (0.5, {"latency_s": None, "error": "boom"}, "fail"),
    ],
)
def test_only_a_gross_tail_fails_by_default(usual, slow, verdict):
    stage = last_stage(lambda _, n: slow if n < 2 else {"latency_s": usual}, stage=ONE)
    assert checks.latency(stage).verdict == verdict


def test_a_fresh_engines_first_requests_are_no_gross_tail_unless_that_is_asked():
    def study(**limits):
        stage = last_stage(stage=ONE, reuse=True, gates=limits)
        return add_step(stage, "reuse", range(100), lambda n: {"latency_s": 30} if n < 10 else {})

    assert checks.latency(study()).verdict == "pass"
    assert checks.latency(study(max_tail_ratio=10)).failed


def test_a_slow_harness_takes_the_blame():
    stage = last_stage(stage=ONE, gates={"max_p99": 0.5})
    stage.main.harness_lag_s = 0.6
    assert "The harness was the bottleneck" in checks.latency(stage).message


def test_one_runaway_answer_is_not_a_change_of_length():
    def fields(step, n):
        return {"output_chars": 2000} if (step.batch_size, n) == (10, 0) else {}

    verdict = checks.truncation(last_stage(fields, stage=stages((20, 5), (20, 10))))
    assert verdict.verdict == "pass"
    assert "+95.0%, outside" in verdict.unproven[0]


def against_baseline(change, **gates):
    old, new = (make_run(stage=ONE, gates=gates) for _ in range(2))
    for run in (old, new):
        run.start_s, run.stages[0].steps[0].usage = 60.0, Usage(peak_vram_bytes=10 * 2**30)
        run.cache_tokens = 90_000
    change(new, new.stages[0].steps[0])
    new.baseline = baseline_of(old)
    return checks.baseline(StageEvidence(new, 1))


def slow_down(step, count, latency):
    for each in step.outcomes[:count]:
        each.latency_s = latency


@pytest.mark.parametrize(
    ("worse", "why"),
    [
        (lambda run, step: setattr(step, "elapsed_s", 15.0), "Throughput"),
        (lambda run, step: slow_down(step, 20, 2.0), "p95 latency"),
        (lambda run, step: setattr(step.usage, "peak_vram_bytes", 12 * 2**30), "Peak VRAM"),
        (lambda run, step: setattr(run, "start_s", 120.0), "Cold start"),
        (lambda run, step: setattr(run, "cache_tokens", 40_000), "The KV cache went from 90,000"),
    ],
)
def test_a_regression_in_cost_fails_on_the_same_hardware_only(worse, why):
    verdict = against_baseline(worse)
    assert (verdict.verdict, verdict.message.startswith(why)) == ("fail", True)

    def elsewhere(run, step):
        worse(run, step)
        run.fingerprint.hardware = "another GPU"

    verdict = against_baseline(elsewhere)
    assert (verdict.verdict, "hardware differs" in verdict.unproven[0]) == ("pass", True)


@pytest.mark.parametrize(
    "harmless",
    [
        lambda run, step: setattr(step, "elapsed_s", 11.0),
        lambda run, step: setattr(step, "elapsed_s", 1.0),
        lambda run, step: slow_down(step, 2, 9.0),
        lambda run, step: slow_down(step, 100, 0.1),
    ],
    ids=["a little slower", "far faster", "two stragglers", "far quicker"],
)
def test_noise_and_improvements_pass(harmless):
    assert against_baseline(harmless).verdict == "pass"


def test_a_baseline_limit_without_a_reading_fails():
    def unread(run, step):
        step.usage = Usage()

    assert against_baseline(unread).verdict == "pass"
    assert against_baseline(unread, max_memory_rise=0.1).verdict == "fail"
