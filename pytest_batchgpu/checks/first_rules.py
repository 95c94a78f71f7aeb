"""Scores a run by version 1 of the ``numeric`` scorer, to compare it with a baseline of 0.1.0.

Version 2 reads more answers, and that gain could hide a drop.
"""

from pathlib import Path

from pytest_batchgpu.evidence.baseline import Baseline, BaselineStage
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Transcript
from pytest_batchgpu.workload.numbers import extract_by_first_rules, format_number

_FIRST = "numeric v1"
_SECOND = "numeric v2"


def needs_the_first_rules(*runs: Baseline) -> bool:
    return {run.fingerprint.scorer for run in runs} == {_FIRST, _SECOND}


def good_by_first_rules(run: Baseline, stage: BaselineStage) -> str | None:
    """Return the stage's ``good`` by those rules, or None if that needs texts that are gone."""
    if run.fingerprint.scorer == _FIRST:
        return stage.good
    folder = Path(run.name)
    if not (folder / "records.jsonl").is_file():
        return stage.good_by_first_rules or None
    evidence = StageEvidence(read_run(folder), stage.stage, folder)
    good = {answer.id for answer in evidence.transcripts() if _is_good(answer)}
    return "".join("1" if id_ in good else "0" for id_ in evidence.main.ids)


def _is_good(answer: Transcript) -> bool:
    if answer.correct is None or answer.error or answer.thinking:
        return answer.good
    number = extract_by_first_rules(answer.text)
    return number is not None and format_number(number) == answer.expected
