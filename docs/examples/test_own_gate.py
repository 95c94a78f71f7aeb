"""A gate of your own: pytest --gpu-stage=3 test_own_gate.py"""

import statistics

import pytest


@pytest.mark.gpu_gate
def test_answers_stay_short(stage_evidence):
    """We pay by the token."""
    lengths = [outcome.output_chars for outcome in stage_evidence.main.answered]
    assert statistics.median(lengths) < 2000
