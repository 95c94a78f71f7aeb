import pytest

from pytest_batchgpu.engines.http.prometheus import parse_cache_tokens, parse_gauges
from pytest_batchgpu.evidence.samples import Gauges


def test_gauges_are_summed_over_engines_and_not_confused_with_longer_names():
    page = b"""# HELP vllm:num_requests_running Running
vllm:num_requests_running{engine="0",model_name="a} b"} 3.0
vllm:num_requests_running{engine="1"} 4.0 1700000000
vllm:num_requests_waiting 2.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} NaN"""
    assert parse_gauges(page) == Gauges(7, 2, None, None)
    assert parse_gauges(b"<html>") is None


def test_sglangs_ranks_and_priorities_are_not_counted_twice():
    page = b"""sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 30.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 30.0
sglang:num_running_reqs{dp_rank="0",priority="1",tp_rank="0"} 12.0
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="0"} 5.0
sglang:num_queue_reqs{tp_rank="0"} 9.0
sglang:token_usage{tp_rank="0"} 0.5"""
    assert parse_gauges(page) == Gauges(35, 9, 0.5, None)


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        (b'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="900"} 1.0', 900),
        (b'vllm:cache_config_info{block_size="16",num_gpu_blocks="2588"} 1.0', 41408),
        (b'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0', None),
        (
            b'vllm:cache_config_info{engine="0",kv_cache_size_tokens="900"} 1.0\n'
            b'vllm:cache_config_info{engine="1",kv_cache_size_tokens="900"} 1.0',
            1800,
        ),
        (b'sglang:max_total_num_tokens{tp_rank="0"} 5000.0', 5000),
    ],
)
def test_the_size_of_the_cache(line, tokens):
    assert parse_cache_tokens(line) == tokens
