"""Which candidate a search recommends, on made-up runs."""

import msgspec
import pytest

from pytest_batchgpu.checks.conclusion import judge_again
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.tuning import Pace, Tuning
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.report.document import build_report
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.tune.runs import CandidateRun
from pytest_batchgpu.tune.search import Search
from pytest_batchgpu.tune.setup import Setup, for_screening
from tests.evidence import make_run
from tests.support import stages

SETTINGS = {"url": "http://127.0.0.1:1", "dataset": "practice", "stage": stages((20, 4), (60, 8))}


class MadeUpRuns:
    """Gives each run, by the name of its folder, the speed and the faults in ``scripts``."""

    def __init__(self, folder, scripts):
        self.folder = folder
        self.scripts = scripts
        self.names = []

    def of(self, entrant, reference, *, reserve_s=0, again=False):
        name = f"{entrant.name}.again" if again else entrant.name
        self.names.append(name)
        return self._run(name, reference, **self.scripts.get(name, self.scripts[entrant.name]))

    def _run(self, name, reference, speeds, wrong_from=99, held=8):
        """``speeds`` are by batch size. From the batch size ``wrong_from``, half are wrong."""
        run = make_run(
            lambda step, n: {"correct": step.batch_size < wrong_from or n % 2 == 0}, **SETTINGS
        )
        run.stages[-1].steps[-1].peak_in_flight = held
        paces = [Pace(batch_size=b, records_per_s=s, error=0.03, held=b) for b, s in speeds.items()]
        best = max(paces, key=lambda pace: pace.records_per_s)
        run.tuning = Tuning(key="", reference=reference and "reference", paces=paces, best=best)
        folder = self.folder / name
        folder.mkdir()
        (folder / "run.json").touch()
        with (folder / "records.jsonl").open("wb") as file:
            for stage in run.stages:
                for step in stage.steps:
                    for each in step.outcomes:
                        each.stage = stage.number
                        each.step = step.name
                        line = msgspec.to_builtins(each) | {"text": f"It is {each.id}."}
                        file.write(msgspec.json.encode(line) + b"\n")
        session = SessionRecord()
        report = build_report(run, session, judge_again(run, session, folder))
        return CandidateRun(folder, run, run.tuning, report)


@pytest.fixture
def search(tmp_path):
    def run(scripts):
        names = [name for name in scripts if name != "reference" and "." not in name]
        settings = validate(SETTINGS | {"candidate": [{"name": name} for name in names]})
        runs = MadeUpRuns(tmp_path, {"reference": at(100)} | scripts)
        found = Search(Setup(settings, GpuInfo()), runs, lambda _: None)
        found.run()
        found.verdicts = [row.verdict for row in found.result.candidates]
        return found, runs.names

    return run


def at(speed, **faults):
    return {"speeds": {8: speed}, **faults}


def test_only_the_fastest_whose_answers_hold_runs_again_and_that_gives_the_gain(search):
    scripts = {"careless": at(300, wrong_from=0), "quick": at(150), "quicker": at(200)}
    found, runs = search(scripts | {"quicker.again": at(180)})
    assert found.verdicts == ["pass", "fail", "pass", "pass"]
    assert (found.result.recommended, found.result.gain) == ("quicker", 1.8)
    assert runs == ["reference", *scripts, "quicker.again"]


@pytest.mark.parametrize("again", [at(108), at(200, wrong_from=8)], ids=["lucky", "unsound"])
def test_the_next_fastest_follows_one_that_its_second_run_does_not_confirm(search, again):
    found, runs = search({"steady": at(150), "first": at(200), "first.again": again})
    assert runs[-2:] == ["first.again", "steady.again"]
    assert found.result.recommended == "steady"
    assert "In its second run" in found.result.candidates[2].findings[0]


def test_a_gain_within_noise_is_not_recommended(search):
    found, runs = search({"copy": at(103), "lucky": at(108)})
    assert (found.best, runs[-2:]) == (None, ["lucky", "lucky.again"])
    assert "a second run did not confirm it" in found.result.reason


def test_a_gain_that_is_only_the_batch_sizes_is_not_the_candidates(search):
    grows = {"speeds": {8: 100, 16: 200}}
    found, _ = search({"reference": grows, "copy": grows})
    assert found.best is None
    assert "Its gain is the batch size's" in found.result.candidates[1].findings[0]
    assert "[[candidate]] with batch_size = 16" in found.result.notes[0]


def test_a_reference_that_fails_only_for_its_batch_size_is_still_of_use(search):
    found, _ = search({"reference": at(100, held=4), "roomy": at(200)})
    assert (found.verdicts, found.result.recommended) == (["fail", "pass"], "roomy")


def test_a_reference_with_wrong_answers_ends_the_search(search):
    found, runs = search({"reference": at(100, wrong_from=8), "quick": at(200)})
    assert (found.has_a_reference, runs) == (False, ["reference"])
    assert "accuracy_drop[stage2]" in str(found.result.candidates[0].findings)


WINDOW = {"window": {"duration": "1h", "records": 9}}
IN_THE_MIDDLE = {"stage": [*stages((50, 10), (500, 128), rehearse=True), *stages((900, 256))]}


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({}, [(50, 10, False), (500, 256, False)]),
        (WINDOW, [(50, 10, False), (500, 256, True)]),
        (WINDOW | IN_THE_MIDDLE, [(50, 10, False), (500, 128, True), (900, 256, False)]),
    ],
)
def test_a_screening_rehearses_only_for_a_forecast(settings, shapes):
    own = {"gates": {"max_drain": 9}, "gate_files": ["mine.py"]}
    short = for_screening(validate(settings | own), 3)
    assert [(stage.records, stage.batch_size, stage.rehearse) for stage in short.stage] == shapes
    assert (short.limits.max_drain, short.gate_files) == (None, ())


def test_a_screening_keeps_a_reference_step_that_gives_its_only_controls():
    plan = stages((256, 256), (900, 256))
    plan[1]["reference_batch_size"] = 50
    assert for_screening(validate({"stage": plan}), 2).stage[1].reference_batch_size == 50
