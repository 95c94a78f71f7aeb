"""A measure that is added to the table is judged wherever answers are compared."""

from pytest_batchgpu.checks import compare, fidelity
from pytest_batchgpu.checks.measures.definition import Measure
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.checks.yardstick import Yardstick
from pytest_batchgpu.cli import main
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.tune.quality import judge_quality
from tests.evidence import answers


def is_reworded(pair):
    return "reworded" if pair.before != pair.after else None


def none_reworded(pairs, terms):
    yield decide(not any(map(is_reworded, pairs)), f"Answers were reworded {terms.when}.")


REWORDING = Measure(judge=none_reworded, flag_for=lambda *_: is_reworded)


def test_one_new_row_reaches_a_stage_a_baseline_the_tuner_and_the_night(saved_runs, monkeypatch):
    old, new = (saved_runs / name for name in ("healthy", "a-little-less-accurate"))
    control, first, last = (
        StageEvidence(read_run(folder), number, folder)
        for folder, number in [(old, 2), (new, 1), (new, 2)]
    )
    rehearsed = answers(["Yes."] * 20)
    pairs = rehearsed.beside(rehearsed)

    def failures():
        return [
            fidelity(control).failed,
            fidelity(first).failed,
            main(["compare", str(old), str(new), "--set=gates.max_accuracy_drop=50%"]) == 1,
            "reworded" in judge_quality(control, last, control.run.settings).loss.message,
            Yardstick(pairs, pairs, {}).fault(pairs[0]._replace(after="Yes")) is not None,
        ]

    assert not any(failures())
    monkeypatch.setattr(compare, "MEASURES", [*compare.MEASURES, REWORDING])
    assert all(failures())
