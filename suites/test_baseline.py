"""This version is no worse than the last."""

from collections.abc import Callable

import pytest

from pytest_batchgpu import StageEvidence, Verdict, checks

pytestmark = pytest.mark.gpu_gate


def test_baseline(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """Accuracy, speed and memory have not regressed since the baseline."""
    gpu_judge(checks.baseline(stage_evidence))
