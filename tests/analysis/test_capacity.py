"""What the engine's own figures say of the batch that it held."""

import csv
import json

import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.analysis.capacity import capacity_in, needs_a_probe
from pytest_batchgpu.checks.conclusion import conclude, judge_again
from pytest_batchgpu.evidence.load import EngineLoad, GaugeReading, summarise_load
from pytest_batchgpu.evidence.samples import Gauges
from pytest_batchgpu.evidence.session import SessionRecord
from tests.evidence import last_stage
from tests.support import read_jsonl, stages

SIZE = 100
SHORT_ANSWERS = {"prompt_tokens": 340, "output_tokens": 3}


def load_of(rows, size=SIZE):
    """Each row is the records running, the records waiting, and the share of the cache in use."""
    readings = [GaugeReading(Gauges(*row, None), row[0] + row[1]) for row in [(0, 0, 0), *rows]]
    return summarise_load(readings, size)


def stage_under(rows, probe=None, lengths=SHORT_ANSWERS, **settings):
    stage = last_stage(lambda *_: lengths, stage=stages((SIZE, SIZE)), **settings)
    stage.main.load, stage.main.probe_load = load_of(rows), probe and load_of(probe)
    return stage


FULL = [(98, 2, 0.3), (100, 0, 0.3)] * 10
DRAIN = [(n, 0, 0.1) for n in range(60, 0, -1)]
CACHE_FULL = [(n, SIZE - n, 0.99) for n in range(25, 36)] * 2
PREFILL = [(n, SIZE - n, 0.05) for n in range(10, 19)] * 2
CAPPED = [(32, 68, 0.2)] * 20
CASES = {
    "full, then a long drain": (FULL + DRAIN, None, "pass", 100, None),
    "cache": (CACHE_FULL + DRAIN, None, "pass", 30, "kv_cache"),
    "cache, after one full moment": ([(100, 0, 0.5), *CACHE_FULL], None, "pass", 30, "kv_cache"),
    "prefill": (PREFILL, FULL, "pass", 14, "prefill"),
    "steady prefill": ([(14, 86, 0.05)] * 20, FULL, "pass", 14, "prefill"),
    "cap": (CAPPED, CAPPED, "fail", 32, "max_num_seqs"),
    "cap, with the probe refused": (CAPPED, None, "fail", 32, "max_num_seqs"),
    "cap just under the size": ([(95, 5, 0.2)] * 20, None, "fail", 95, "max_num_seqs"),
    "cap behind prefill": (PREFILL, CAPPED, "fail", 14, "max_num_seqs"),
    "cap as the cache fills": ([(32, 68, 0.95)] * 20, CAPPED, "fail", 32, "max_num_seqs"),
    "unexplained, with the probe refused": (PREFILL, None, "fail", 14, "unknown"),
    "slow to fill, to one short": ([*PREFILL, (99, 1, 0.3)], PREFILL, "pass", 14, "prefill"),
    "one batch, slow to fill": ([*PREFILL, (100, 0, 0.3)], None, "pass", 100, None),
    "one reading": ([(40, 60, 0.1)], None, "skip", None, None),
    "figures that never moved": ([(0, 0, 0)] * 20, None, "skip", None, None),
}


@pytest.mark.parametrize(("rows", "probe", "verdict", "held", "cause"), CASES.values(), ids=CASES)
def test_diagnosis(rows, probe, verdict, held, cause):
    stage = stage_under(rows, probe)
    assert capacity_in(stage.main)[:2] == (held, cause)
    assert checks.batch_size(stage).verdict == verdict


@pytest.mark.parametrize(
    ("rows", "wanted"), [(FULL, False), (CACHE_FULL, False), (PREFILL, True), (CAPPED, True)]
)
def test_the_probe_is_sent_only_when_a_cap_could_explain_the_queue(rows, wanted):
    assert needs_a_probe(stage_under(rows).main) == wanted


def test_prefill_is_not_blamed_when_the_answers_are_longer_than_the_prompts():
    stage = stage_under(PREFILL, FULL, {"prompt_tokens": 30, "output_tokens": 300})
    assert capacity_in(stage.main).limited_by == "unknown"


@pytest.mark.parametrize(("lag_s", "verdict"), [(0.6, "fail"), (0, "skip")])
def test_an_engine_that_is_neither_full_nor_queuing_never_passes(lag_s, verdict):
    stage = stage_under(FULL)
    starved = [GaugeReading(Gauges(40, 0, 0.1, None), SIZE)] * 20
    stage.main.load, stage.main.harness_lag_s = summarise_load(starved, SIZE), lag_s
    found = checks.batch_size(stage)
    assert (found.verdict, "harness could not keep up" in found.message) == (verdict, bool(lag_s))


def test_the_conclusion_claims_only_what_was_held():
    run = stage_under(CACHE_FULL).run
    found = conclude(run, SessionRecord(), judge_again(run, SessionRecord()))
    assert (found.verdict, found.largest_batch_size) == ("pass", 30)
    assert "That batch size 100 is sound: the engine held 30." in found.unproven


@pytest.mark.parametrize(("floor", "verdict"), [(0.3, "pass"), (0.31, "fail")])
def test_a_floor_on_the_share_held(floor, verdict):
    stage = stage_under(CACHE_FULL, gates={"min_batch_held": floor})
    assert checks.batch_size(stage).verdict == verdict


def test_the_floor_fails_without_figures():
    assert checks.batch_size(stage_under([], gates={"min_batch_held": 0.3})).failed


@pytest.mark.parametrize(
    ("running", "queued", "verdict"), [(100, 20, "pass"), (95, 2, "pass"), (40, 19, "fail")]
)
def test_an_older_run_is_judged_by_its_peak(running, queued, verdict):
    stage = stage_under([])
    stage.main.load = EngineLoad(
        readings=20, queued_readings=queued, peak_running=running, peak_waiting=9
    )
    assert checks.batch_size(stage).verdict == verdict


@pytest.mark.parametrize(
    ("trace", "verdict", "cause", "least", "most"),
    [
        ("rtx4090-llama-8b", "pass", "kv_cache", 30, 38),
        ("rtxpro6000x2-qwen3-32b", "fail", "max_num_seqs", 128, 128),
    ],
)
def test_traces_of_real_gpus(data, trace, verdict, cause, least, most):
    folder, size = data / "gpu-traces" / trace, 256
    requests = read_jsonl(folder / "requests.jsonl")
    with (folder / "timeseries.csv").open() as file:
        rows = [
            (int(row["running"]), int(row["waiting"]), float(row["kv_cache_pct"]) / 100)
            for row in csv.DictReader(file)
        ]

    def lengths(_, n):
        return {
            "prompt_tokens": requests[n]["input_toks"],
            "output_tokens": requests[n]["output_toks"],
        }

    stage = last_stage(lengths, stage=stages((len(requests), size)))
    stage.main.load = load_of(rows, size)
    found = capacity_in(stage.main)
    cap = json.loads((folder / "meta.json").read_text())["engine_kwargs"]["max_num_seqs"]
    assert (checks.batch_size(stage).verdict, found.limited_by) == (verdict, cause)
    assert least <= found.held <= most
    assert found.cap == (cap if cap < size else None)
