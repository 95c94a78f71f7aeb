"""The batch can be promised."""

from collections.abc import Callable

import pytest

from pytest_batchgpu import StageEvidence, Verdict, checks

pytestmark = pytest.mark.gpu_gate


def test_window(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """On 95 nights in 100 the whole job ends inside its window, with nobody's help."""
    gpu_judge(checks.window(stage_evidence))
