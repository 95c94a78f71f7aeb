import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.plan.planner import make_plan
from pytest_batchgpu.settings.validate import validate
from tests.support import stages


def steps(available=1319, **settings):
    settings = validate(settings)
    plan = make_plan(settings, available, len(settings.stage))
    return [
        [(step.name, step.first, step.last, step.batch_size) for step in stage.steps]
        for stage in plan
    ]


def test_the_default_plan():
    assert steps() == [
        [("main", 0, 50, 10)],
        [("bridge", 0, 50, 50), ("main", 0, 500, 50)],
        [("main", 0, 500, 256)],
        [("reference", 500, 1319, 50), ("main", 0, 1319, 256)],
    ]


def test_a_bridge_keeps_the_batch_size_when_the_earlier_records_cannot_fill_the_new_one():
    assert steps(stage=stages((10, 5), (100, 50)))[1][0] == ("bridge", 0, 100, 5)


def test_a_small_dataset_caps_a_default_stage_but_not_one_that_was_asked_for():
    assert steps(available=100)[3] == [("main", 0, 100, 100)]
    with pytest.raises(InputError, match="asks for 200 records, but the dataset has 100"):
        steps(available=100, stage=stages((200, 8)))
