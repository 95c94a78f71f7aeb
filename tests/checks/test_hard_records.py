"""Limits allow for a step whose records were chosen for being hard, and for nothing more."""

import pytest

from pytest_batchgpu import checks
from tests.evidence import add_step, last_stage
from tests.support import stages

HARD = {"correct": False, "finish_reason": "length", "latency_s": 5.0, "output_chars": 500}
LIMITS = {"min_accuracy": 0.95, "max_truncated": 0.05, "max_p95": 2}
GATES = [checks.accuracy, checks.truncation, checks.latency]


def with_a_remainder(fields):
    """One record in 50 is hard. The remainder has 20 of those, and 60 others."""
    plan = stages((1000, 60), rehearse=True)
    stage = last_stage(lambda _, n: HARD if n < 20 else {}, stage=plan, gates=LIMITS)
    return add_step(stage, "remainder", range(80), fields)


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.name)
def test_records_that_were_as_hard_in_the_main_step_pass_and_are_listed(gate):
    verdict = gate(with_a_remainder(lambda n: HARD if n < 20 else {}))
    assert verdict.verdict == "pass"
    assert "remainder step" in "".join(verdict.unproven)


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.name)
def test_a_remainder_that_is_worse_than_its_records_explain_fails(gate):
    worse = HARD | {"latency_s": 15.0}
    verdict = gate(with_a_remainder(lambda n: worse if n < 50 else {}))
    assert verdict.failed
    assert "In the remainder step" in verdict.message


def test_a_main_step_that_ends_on_a_part_filled_batch_serves_the_remainder_gate():
    plan = stages((100, 60), rehearse=True)
    assert checks.remainder(last_stage(stage=plan)).verdict == "pass"
    lost = {"error": "timed out", "latency_s": None, "correct": False}
    verdict = checks.remainder(last_stage(lambda _, n: lost if n >= 60 else {}, stage=plan))
    assert (verdict.verdict, "40 of 100 requests failed" in verdict.message) == ("fail", True)


@pytest.mark.parametrize(
    ("records", "limits", "why"),
    [(120, {}, "did not finish its remainder step"), (100, {"max_drain": 99}, "Run it again")],
)
def test_a_main_step_does_not_serve_if_it_ends_full_or_the_drain_has_a_limit(records, limits, why):
    verdict = checks.remainder(last_stage(stage=stages((records, 60), rehearse=True), gates=limits))
    assert (verdict.verdict, why in verdict.message) == ("fail", True)


def test_long_answers_may_come_back_nearer_the_usual_length():
    assert checks.truncation(with_a_remainder(lambda _: {})).verdict == "pass"
    assert checks.truncation(with_a_remainder(lambda _: {"output_chars": 20})).failed


def test_long_prompts_without_controls_are_not_held_to_the_floor_and_are_listed():
    stage = last_stage(stage=stages((1000, 60), rehearse=True), gates=LIMITS)
    positions = [*range(2000, 2015), *range(100, 145)]
    add_step(stage, "long_inputs", positions, lambda n: {"correct": n >= 15})
    verdict = checks.accuracy(stage)
    assert verdict.verdict == "pass"
    assert "Accuracy is 75.0%" in verdict.unproven[0]


def test_long_prompts_without_controls_are_held_to_a_limit_of_zero():
    stage = last_stage(stage=stages((1000, 60), rehearse=True), gates={"max_truncated": 0})
    positions = [*range(2000, 2015), *range(100, 145)]
    add_step(stage, "long_inputs", positions, lambda n: HARD if n < 15 else {})
    assert "In the long_inputs step" in checks.truncation(stage).message


def test_the_remainder_may_be_as_slow_as_the_main_steps_first_batch():
    burst = {"latency_s": 3.0}
    plan = stages((2000, 60), rehearse=True)
    stage = last_stage(lambda _, n: burst if n < 60 else {}, stage=plan, gates=LIMITS)
    add_step(stage, "remainder", range(100, 180), lambda n: burst if n < 60 else {})
    assert checks.latency(stage).verdict == "pass"


def test_one_straggler_in_the_main_step_does_not_excuse_a_slow_remainder():
    plan = stages((2000, 60), rehearse=True)
    stage = last_stage(
        lambda _, n: {} if n else {"latency_s": 90}, stage=plan, gates={"max_p99": 2}
    )
    add_step(stage, "remainder", range(80), lambda _: {"latency_s": 20})
    assert checks.latency(stage).failed
