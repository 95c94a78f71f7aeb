"""A measure that is added to the table is judged wherever answers are compared."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence

from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks import compare, fidelity
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.measures.definition import Measure, Terms
from pytest_batchgpu.cli import main
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.night.canaries import Canaries
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.routes.answer import Answer, Choice
from pytest_batchgpu.tune.quality import judge_quality
from tests.support import ROOT, read_jsonl


def the_manuals_example():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    names = {
        each.__name__: each
        for each in (Finding, Harm, Iterator, Measure, Sequence, Terms, TextPair)
    }
    exec(code, names)
    return names["SCRIPT"]


def accented(text):
    return text.replace("so there", "só there")


def with_accents(source, folder, number):
    """Copy a run, with an accent in each answer of one stage. No built-in measure minds that."""
    shutil.copytree(source, folder)
    lines = read_jsonl(folder / "records.jsonl")
    for line in lines:
        if line["stage"] == number:
            line |= {"text": accented(line["text"]), "text_hash": line["text_hash"] + 1}
    (folder / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return StageEvidence(read_run(folder), number, folder)


def test_one_new_row_reaches_a_stage_a_baseline_compare_tune_and_the_night(
    saved_runs, tmp_path, monkeypatch
):
    healthy = saved_runs / "healthy"
    reference = StageEvidence(read_run(healthy), 2, healthy)
    under_load = with_accents(healthy, tmp_path / "load", 2)
    since_a_baseline = with_accents(saved_runs / "a-little-less-accurate", tmp_path / "version", 1)
    rehearsal = Rehearsal(shutil.copytree(healthy, tmp_path / "rehearsal"))
    requests = [json.dumps({"id": id_, "body": {"messages": []}}) for id_ in reference.main.ids]
    (rehearsal.folder / "requests.jsonl").write_text("\n".join(requests))
    [rehearsed] = reference.transcripts(reference.main.outcomes[:1])

    def failures():
        canaries = Canaries(rehearsal, rehearsal.run.settings, {})
        return [
            fidelity(under_load).failed,
            fidelity(since_a_baseline).failed,
            main(["compare", str(healthy), str(under_load.folder)]) == 1,
            judge_quality(reference, under_load, reference.run.settings).loss.failed,
            bool(canaries.fault(rehearsed.id, Answer(choices=[Choice(accented(rehearsed.text))]))),
        ]

    assert failures() == [False] * 5
    monkeypatch.setattr(compare, "MEASURES", [*compare.MEASURES, the_manuals_example()])
    assert failures() == [True] * 5
