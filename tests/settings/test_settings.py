import pytest

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.paths import make_portable
from pytest_batchgpu.settings.sources import load_settings
from pytest_batchgpu.units import parse_duration, parse_size


def with_assignments(*assignments):
    return load_settings(None, {}, assignments)


@pytest.mark.parametrize(
    "text", ["5400", "5400s", "90m", "1.5 hours", "1h 30min", "01:30:00", "PT1H30M"]
)
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["1:30", "-5s", "1.2.3s", "1,5h", "1h30", "nan", ""])
def test_an_ambiguous_or_wrong_duration_is_refused(text):
    with pytest.raises(ValueError, match="write a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512", 512), ("2kB", 2000), ("1.5 GiB", 3 * 2**29), ("24G", 24 * 2**30), ("1Mi", 2**20)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_later_sources_win_and_paths_follow_their_file(project):
    text = '[tool.batchgpu]\nmodel = "a"\ndataset = "d.jsonl"\nbaseline = "old"\nseed = 1\n'
    project.write("pyproject.toml", text)
    project.write("d.jsonl", "")
    inner = project.write("inner/pyproject.toml", "[tool.other]").parent
    settings = load_settings(None, {"model": "b"}, ["seed=2"], search_from=inner)
    assert (settings.model, settings.seed) == ("b", 2)
    assert (settings.dataset, settings.baseline) == (
        str(project.path / "d.jsonl"),
        str(project.path / "old"),
    )


def test_a_settings_file_that_came_out_empty_does_not_mean_no_limits(project):
    with pytest.raises(InputError, match="holds no settings"):
        load_settings(project.write("empty.toml", ""), {})


def test_assignments_take_toml_or_plain_text():
    settings = with_assignments(
        "model=1.5",
        "gates.max_p99=90s",
        "gates.min_accuracy=85%",
        "engine_args.eager=true",
        "stage.3.batch_size=128",
        "job.records=5,000",
    )
    assert (settings.model, settings.limits.max_p99, settings.limits.min_accuracy) == (
        "1.5",
        90,
        0.85,
    )
    assert settings.engine_args == {"eager": True}
    assert settings.job.records == 5000
    assert [stage.batch_size for stage in settings.stage] == [10, 50, 128, 256]


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["min_accuracy=0.9"], "Did you mean gates.min_accuracy"),
        (["gates.min_accuracy=85"], "gates.min_accuracy is wrong: Expected float <= 1"),
        (["gates.min_accuracy=nan"], "gates.min_accuracy is wrong"),
        (["gates.max_p99=soon"], "write a duration"),
        (["gates.max_p99=-1"], "gates.max_p99 is wrong"),
        (["feed=wave"], "Did you mean waves"),
        (["stage=[]"], "stage is wrong"),
        (["stage=[{records=5}]"], "stage.1 is wrong: .*batch_size"),
        (["stage=3", "stage.1.records=5"], "stage"),
        (["stage.9.records=5"], "from 1 to 4"),
        (["stage.1.records=5"], "cannot fill a batch of 10"),
        (["model=a", "model.name=b"], "model is not a table"),
        (["gates"], "Write KEY=VALUE"),
        (["url=localhost:8000"], "Write it like http"),
        (["url=http://a", "engine=vllm"], "Remove one of the two"),
        (["url=http://a", "reuse=true"], "fresh engines"),
        (["engine=openai"], "needs a server"),
        (["engine_command=serve"], "has no {port}"),
        (["sampling.stream=true"], "set by the run itself"),
        (["sampling.n=2"], "needs samples that can differ"),
    ],
)
def test_wrong_settings_name_the_cause(assignments, message):
    with pytest.raises(InputError, match=message):
        with_assignments(*assignments)


def test_portable_settings_mean_the_same_from_another_folder(project, monkeypatch):
    monkeypatch.chdir(project.path)
    (project.path / "gsm8k").mkdir()
    here, inner = ({"dataset": "./gsm8k", "job": {"command": "job"}} for _ in range(2))
    make_portable(here, project.path)
    make_portable(inner, project.path / "ci")
    assert here == {"dataset": "./gsm8k", "job": {"command": "job"}}
    assert inner == {"dataset": "../gsm8k", "job": {"command": "job", "directory": ".."}}
