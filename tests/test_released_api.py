"""The names of every release stay. Add to these lists, and never remove from them."""

import pytest

import pytest_batchgpu
from pytest_batchgpu import checks

ATTRIBUTES = {
    "Completion": "error finish_reason latency_s output_tokens prompt_tokens replica text ttft_s",
    "EngineError": "",
    "EngineHandle": "alive generate process_ids reset_cache stop url",
    "GpuInfo": "driver gpus has_driver problem",
    "GpuSampler": "measure samples summary",
    "StageEvidence": "lacks limits main plan ramp ramp_so_far saved step",
    "Verdict": "failed limit message name observed samples stage unproven verdict",
    "Workload": "expected has_gold request score",
}
CHECKS = """
    accuracy accuracy_drop answers baseline batch_size errors fidelity latency long_inputs origin
    records remainder replicas resources resume reuse truncation window
"""


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_exported_type_keeps_its_attributes(name):
    assert set(ATTRIBUTES[name].split()) <= set(dir(getattr(pytest_batchgpu, name)))


@pytest.mark.parametrize("name", CHECKS.split())
def test_a_check_is_still_a_documented_function_of_a_stage(name):
    check = getattr(checks, name)
    assert (check.__name__, name in checks.__all__, bool(check.__doc__)) == (name, True, True)
