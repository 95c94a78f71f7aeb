"""No record is left waiting."""

from collections.abc import Callable

import pytest

from pytest_batchgpu import StageEvidence, Verdict, checks

pytestmark = pytest.mark.gpu_gate


def test_latency(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """The tail of the latencies is within its limits."""
    gpu_judge(checks.latency(stage_evidence))
