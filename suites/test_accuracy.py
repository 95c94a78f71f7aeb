"""The answers are right, and stay right as the batch grows."""

from collections.abc import Callable

import pytest

from pytest_batchgpu import StageEvidence, Verdict, checks

pytestmark = pytest.mark.gpu_gate


def test_answers(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """No answer loops or is broken, and different prompts get different answers."""
    gpu_judge(checks.answers(stage_evidence))


def test_accuracy(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """Enough answers are right."""
    gpu_judge(checks.accuracy(stage_evidence))


def test_accuracy_drop(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """The same records are answered as well as at their smallest batch size."""
    gpu_judge(checks.accuracy_drop(stage_evidence))


def test_truncation(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """Answers are whole, readable, and as long as they were."""
    gpu_judge(checks.truncation(stage_evidence))


def test_fidelity(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """The answers under load are the model's own, and the model is the baseline's."""
    gpu_judge(checks.fidelity(stage_evidence))
