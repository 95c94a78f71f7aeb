"""The engine makes good use of the machine, and fits in it."""

from collections.abc import Callable

import pytest

from pytest_batchgpu import StageEvidence, Verdict, checks

pytestmark = pytest.mark.gpu_gate


def test_resources(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """Memory, storage, cache and throttling stay within their limits."""
    gpu_judge(checks.resources(stage_evidence))


def test_reuse(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """A warm engine answers as well as a fresh one for each chunk."""
    gpu_judge(checks.reuse(stage_evidence))


def test_replicas(stage_evidence: StageEvidence, gpu_judge: Callable[[Verdict], None]) -> None:
    """No replica answers worse than the others."""
    gpu_judge(checks.replicas(stage_evidence))
