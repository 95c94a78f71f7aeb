"""The three verdicts, and what is gathered on the way to one."""

import random

import numpy as np
import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.compare import compare
from pytest_batchgpu.checks.every_step import undiluted
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.measures.definition import Terms
from pytest_batchgpu.checks.verdicts import all_of, decide
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP, BAD_RECORDS
from pytest_batchgpu.evidence.steps import Transcript
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.routes.sketch import sketch_of
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.settings.validate import validate
from tests.checks.simulation import Labels, Simulation
from tests.evidence import JUDGE, add_step, answers, last_stage


def verdict_on(lost, gained, records, margin=None, **judge):
    harm = Harm({1: lost, -1: gained, 0: records - lost - gained}, is_paired=True)
    found = Finding(harm=harm, summary="It fell.", margin=ACCURACY_DROP, wants="pairs")
    return Judge(Limits(max_accuracy_drop=margin), 0.003, **judge)([found])


@pytest.mark.parametrize(
    ("counts", "margin", "verdict", "wants"),
    [
        ((40, 5, 500), None, "fail", []),
        ((5, 5, 1000), None, "pass", []),
        ((2, 2, 50), None, "pass", []),
        ((16, 8, 500), None, "pass", ["pairs"]),
        ((26, 9, 500), None, "inconclusive", ["pairs"]),
        ((2, 2, 50), 0.03, "inconclusive", ["pairs"]),
        ((40, 5, 500), 0.15, "pass", []),
        ((40, 5, 500), 0.08, "inconclusive", ["pairs"]),
    ],
    ids=[
        "harm is shown", "less than the margin is shown", "a small plan", "harm in sight",
        "chance seldom gives it", "a set margin is not widened", "harm within a set margin",
        "harm that may be within it",
    ],
)  # fmt: skip
def test_verdicts(counts, margin, verdict, wants):
    found = verdict_on(*counts, margin)
    assert (found.verdict, found.wants) == (verdict, wants)
    assert found.bounds["accuracy_drop"] > found.observed


def test_a_set_margin_can_wait_for_a_later_stage():
    assert verdict_on(2, 2, 50, 0.03, decided_later=True).verdict == "pass"


def test_the_records_that_it_asks_for_do_settle_it():
    message = verdict_on(2, 2, 50, 0.03).message
    records = int(message.partition("About ")[2].partition(" ")[0].replace(",", ""))
    assert verdict_on(*[records // 25] * 2, round(records * 1.1), 0.03).verdict == "pass"
    assert verdict_on(*[records // 50] * 2, records // 2, 0.03).verdict == "inconclusive"


def test_a_failure_outranks_a_doubt_and_a_doubt_a_pass():
    doubt = Verdict(verdict="inconclusive", message="Perhaps.")
    assert all_of([decide(True, "Yes."), doubt]).verdict == "inconclusive"
    assert all_of([doubt, decide(False, "No.")]).verdict == "fail"


@pytest.mark.parametrize(("lost", "gained"), [(10, 0), (12, 2)])
def test_eleven_points_on_ninety_records_do_not_pass(lost, gained):
    assert verdict_on(lost, gained, 90).failed


@pytest.mark.parametrize(
    ("flips", "share", "temperature", "passes"),
    [(0.06, 0, 0, True), (0.02, 0.3, 0, False), (0.3, 0, 1, True), (0.1, 0.6, 1, False)],
)
def test_labels_are_held_to_the_controls_own_rate(flips, share, temperature, passes):
    for seed in range(3):
        model = Labels(random.Random(seed), flips, share)
        assert Simulation(model, temperature=temperature).result().passed == passes


@pytest.mark.parametrize(
    ("gate", "fault", "count"),
    [(checks.errors, {"error": "boom"}, 8), (checks.accuracy_drop, {"correct": False}, 12)],
)
def test_clean_answers_that_were_gathered_do_not_dilute_the_main_steps_harm(gate, fault, count):
    def fields(step, n):
        return fault if step.batch_size == 256 and n < count else {}

    stage = last_stage(fields, through=3, gates={"max_error_rate": 0.01})
    add_step(stage, "more_control", range(500, 3000), batch_size=50)
    add_step(stage, "more", range(500, 3000), lambda n: {"correct": n % 50 > 0})
    for outcome in stage.step("more_control").outcomes[1::45]:
        outcome.correct = False
    assert gate(stage).failed


def test_clean_repeats_do_not_dilute_a_drop_since_the_baseline():
    def run_with(wrong):
        return last_stage(lambda _, n: {"correct": n not in wrong}, through=3, baseline="old")

    old, stage = run_with(range(9)), run_with(range(9, 35))
    stage.run.baseline = baseline_of(old.run)
    add_step(stage, "more", range(500))
    for outcome in stage.step("more").outcomes:
        outcome.id, outcome.lap = f"{outcome.id}#1", 1
    assert "Without the answers that were gathered" in checks.baseline(stage).message


def test_the_main_step_alone_states_the_widest_of_its_bounds():
    def found(count):
        return Finding(
            harm=Harm.among(count, 2000), tolerance=0.004, summary="", margin=BAD_RECORDS
        )

    parts = [found(17), found(16)]
    verdict = undiluted(Judge(Limits(), level=1e-6), parts)
    assert verdict.bounds == {"bad_records": parts[0].bound}


def test_a_drop_that_the_user_accepts_is_accepted_in_every_step():
    def wrong(n):
        return {"correct": n % 20 > 0}

    stage = last_stage(lambda step, n: wrong(n) if step.batch_size == 256 else {}, through=3)
    add_step(stage, "soak", range(500), wrong)
    assert checks.accuracy_drop(stage).failed
    stage.run.settings = validate({"gates": {"max_accuracy_drop": 0.1}})
    assert not checks.accuracy_drop(stage).failed


def test_a_ranking_whose_scores_hardly_move_has_to_keep_its_best_document():
    def rankings(shift):
        scores = np.array([[0.9], [0.5], [0.1]])
        return answers(sketch_of("scores", scores, [(n + shift) % 9, 9, 10]) for n in range(100))

    terms = Terms(when="under load", labels_are_steady=True)
    assert not JUDGE(compare(rankings(0), rankings(0), terms)).failed
    assert "kept the best document" in JUDGE(compare(rankings(0), rankings(1), terms)).message


@pytest.mark.parametrize(("mixed_up", "fails"), [(0, False), (30, True)])
def test_an_answer_in_another_adapters_words(mixed_up, fails):
    def written(mixed_up, wording):
        for n in range(200):
            greeting = ["Ahoy matey", "Dear madam"][(n + (n < mixed_up)) % 2]
            text = f"{greeting}, parcel x{n} of order y{n} {wording} depot z{n} on day w{n}."
            where = {"stage": 1, "step": "main", "correct": None, "prompt": f"Where is x{n}?"}
            yield Transcript(id=str(n), text=text, asked_model=["pirate", "butler"][n % 2], **where)

    sides = map(Answers.of_transcripts, [written(0, "left"), written(mixed_up, "quit")])
    verdict = JUDGE(compare(*sides, Terms(when="under load")))
    assert (verdict.failed, "an answer of the model" in verdict.message) == (fails, fails)
