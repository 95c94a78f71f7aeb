"""The table of gates, and what is derived from it."""

import pkgutil

import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.table import built_in_gates, gates_at, refuse_unchecked_limits
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.stage import asked_stages
from pytest_batchgpu.plan.steps import STEPS
from pytest_batchgpu.settings.schema import Limits
from tests.evidence import make_run
from tests.support import stages


def test_every_limit_belongs_to_one_gate():
    claimed = [name for gate in built_in_gates().values() for name in gate.limits]
    limits = {*Limits.__struct_fields__, "job.max_redone"}
    assert sorted(claimed) == sorted(limits - {"false_alarm_rate", "throughput_batch_size"})


def test_a_step_opts_out_only_of_gates_that_exist():
    assert {name for kind in STEPS.values() for name in kind.opts_out} <= built_in_gates().keys()


def test_no_export_hides_a_submodule():
    assert not {module.name for module in pkgutil.iter_modules(checks.__path__)} & {*checks.__all__}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gates": {"min_reuse_speedup": 2}}, "--gpu-reuse"),
        ({"gates": {"min_identical": 1}}, "no stage has a larger batch"),
        ({"gates": {"max_drift": 0.1}}, "no stage has a soak"),
        ({"gates": {"max_drain": "1m"}}, "no stage is a rehearsal"),
        ({"job": {"max_redone": 0}}, "job.max_redone is set, but no stage is a rehearsal"),
        ({"gates": {"max_replica_slowdown": 2}}, "the run has one replica"),
        ({"gates": {"max_latency_rise": 1}}, "there is no baseline"),
    ],
)
def test_a_limit_that_no_stage_would_check_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        refuse_unchecked_limits(make_run(stage=stages((10, 2)), **settings))


@pytest.mark.parametrize("settings", [{}, {"reuse": True}, {"stage": stages((9, 3), (9, 9))}])
def test_the_levels_of_all_gates_add_up_to_the_budget(settings):
    run = make_run(**settings)
    spent = 0
    for stage in asked_stages(run):
        judge = Judge.of(stage)
        spent += judge.level * sum(gate.tests_at(stage) for gate in gates_at(stage))
        spent += 2 * (judge.level_of_bounds or 0)  # Accuracy, and bad records.
    assert spent == pytest.approx(0.01)
