"""Walks the table of steps: a fault in any one of them fails the run."""

import copy
import itertools
import re

import pytest

from pytest_batchgpu.checks.conclusion import conclude, judge_again
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.plan.steps import STEPS as ALL_STEPS
from tests.support import Project, server_command, slow_except

STEPS = {name: kind for name, kind in ALL_STEPS.items() if not kind.is_gathered}
"""A healthy run gathers nothing. test_gathering.py has the other steps."""
each_step = pytest.mark.parametrize("name", slow_except("main", "long_control", of=STEPS))
LAST_STAGE = {"records": 64, "batch_size": 24, "reference_batch_size": 8, "rehearse": True}
EVERY_STEP = {
    "stage": [{"records": 24, "batch_size": 8}, LAST_STAGE | {"soak": "0.3s"}],
    "replicas": 2,
    "reuse": True,
    "study": {"chunk_size": 64, "batch_size": 24},
    "gates": {
        "min_accuracy": 0.75,
        "max_p99": "30s",
        "max_long_p99": "30s",
        "max_drain": "30s",
        "max_memory_growth": "1GiB",
    },
    "job": {"schedule": "kill@after:5"},
}


@each_step
def test_wrong_answers_in_one_step_fail_the_run(project, name):
    command = server_command(wrong_in_step=[project.path / "run" / "run.json", name])
    run = project.gate("-k", "not resume", engine_command=command, **EVERY_STEP)
    run.expect(1, "Stage 1 (batch 8) is the largest that passed")
    assert {record["step"] for record in run.records if not record["correct"]} == {name}
    gate = "long_inputs" if "accuracy" in STEPS[name].opts_out else "accuracy"
    assert re.search(r"Accuracy (is|fell from 100.0% to) 0.0%", run.gate(gate, 2)["message"])


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    folder = project.gate(engine_command=server_command(), **EVERY_STEP).expect(0).folder
    return read_run(folder), read_session(folder)


FAULTS = {
    "wrong": ({"correct": False}, "Accuracy"),
    "cut off": ({"finish_reason": "length"}, "gates.max_truncated"),
    "unreadable": ({"answer": None}, "gates.max_unreadable"),
    "slow": ({"latency_s": 60.0}, "p99 = 30 s"),
    "failed": ({"error": "boom", "latency_s": None, "correct": False}, "boom"),
    "misfiled": ({"id": "stray"}, "missing"),
}


EXCUSED = {("long_control", "cut off"), ("long_control", "unreadable"), ("long_control", "wrong")}
"""Padding does that to some of a healthy model's answers."""


@pytest.mark.parametrize(("name", "fault"), sorted({*itertools.product(STEPS, FAULTS)} - EXCUSED))
def test_any_other_fault_in_one_step_fails_the_run(healthy, name, fault):
    fields, why = FAULTS[fault]
    run, session = copy.deepcopy(healthy)
    [step] = [step for step in run.stages[1].steps if step.name == name]
    for outcome in sorted(step.outcomes, key=lambda each: (each.padded, each.id))[::2]:
        for field, value in fields.items():
            setattr(outcome, field, value)
    verdicts = judge_again(run, session)
    assert conclude(run, session, verdicts).verdict in ("fail", "inconclusive")
    assert any(why in verdict.message for verdict in verdicts if verdict.failed)
