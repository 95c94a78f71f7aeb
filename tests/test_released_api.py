"""The names of every release stay. Add to these lists, and never remove from them."""

import pytest

import pytest_batchgpu
from pytest_batchgpu import checks
from tests.support import server_command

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
PROGRAM = """
import pytest

import pytest_batchgpu as api
from pytest_batchgpu import checks


def test_engines(warm_engine, gpu_workload, gsm8k):
    assert isinstance(warm_engine, api.EngineHandle) and isinstance(gsm8k, api.Workload)
    record = gpu_workload.records[0]
    assert isinstance(record, api.Record) and record.id and record.question and record.answer
    assert gpu_workload.has_gold and isinstance(record.fields, dict)
    [done] = warm_engine.generate([gpu_workload.request(record)], batch_size=1, max_tokens=64)
    assert isinstance(done, api.Completion) and done.every_choice[0].text == done.text
    assert (done.error, done.finish_reason, done.replica) == (None, "stop", None)
    assert done.prompt_tokens and done.output_tokens and 0 < done.ttft_s <= done.latency_s
    score = gpu_workload.score(done.text, record)
    assert (score.answer, score.correct) == (gpu_workload.expected(record), True)
    assert warm_engine.info.model and warm_engine.info.context_limit and warm_engine.start_s > 0
    assert warm_engine.url.endswith("/v1") and warm_engine.process_ids and warm_engine.reset_cache()
    warm_engine.stop()
    assert not warm_engine.alive
    with pytest.raises(api.EngineError):
        warm_engine.generate(["Hello"])


def test_sampling(gpu_sampler, gpu_info):
    assert isinstance(gpu_sampler, api.GpuSampler) and isinstance(gpu_info, api.GpuInfo)
    assert not (gpu_info.gpus or gpu_info.problem) and gpu_info.has_driver == bool(gpu_info.driver)
    with gpu_sampler.measure() as block:
        pass
    assert 0 < len(block.samples) <= len(gpu_sampler.samples)
    assert gpu_sampler.summary.peak_vram_bytes is None


@pytest.mark.gpu_gate
def test_evidence(stage_evidence, gpu_judge):
    stage, main = stage_evidence, stage_evidence.main
    assert isinstance(stage, api.StageEvidence) and stage.is_last == (stage.number == 2)
    assert main is stage.step("main") is stage.ramp[-1] is stage.ramp_so_far[-1] is stage.steps[-1]
    assert (len(main.answered), main.failed) == (stage.plan.records, []) and main.elapsed_s > 0
    assert main.batch_size == stage.plan.batch_size and not stage.plan.rehearse
    assert stage.saved.number == stage.number and "a thing" in str(stage.lacks("a thing"))
    assert all(each.prompt and each.text for each in stage.transcripts(main.outcomes[:3]))
    pairs = checks.pair_up(stage, main)
    assert bool(pairs) == stage.is_last and all(p.before.id == p.after.id for p in pairs)
    limit = stage.limits.max_error_rate
    few = checks.each_step(stage, lambda step: checks.at_most("Errors", len(step.failed), limit))
    enough = checks.at_least("Answers", len(main.outcomes), 1, samples=7)
    assert (enough.verdict, enough.failed, enough.limit, enough.samples) == ("pass", False, 1, 7)
    assert (checks.accuracy(stage).name, checks.errors(stage).stage) == ("accuracy", stage.number)
    gpu_judge(checks.all_of([few, enough, checks.skipped("Nothing else.")]))
"""
CHECKS = """
    accuracy accuracy_drop answers baseline batch_size errors fidelity latency long_inputs origin
    records remainder replicas resources resume reuse truncation window
"""


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_exported_type_keeps_its_attributes(name):
    assert set(ATTRIBUTES[name].split()) <= set(dir(getattr(pytest_batchgpu, name)))


def test_a_program_that_uses_the_documented_types_still_works(project):
    project.write("test_program.py", PROGRAM)
    project.configure(engine_command=server_command())
    project.pytest("test_program.py", "-k", "not evidence").expect(0, "2 passed")
    run = project.pytest("--gpu-stage=2", "--gpu-out=run", "test_program.py", "-k", "not engines")
    assert run.expect(0).gate("evidence", 2)["verdict"] == "pass"


@pytest.mark.parametrize("name", CHECKS.split())
def test_a_check_is_still_a_documented_function_of_a_stage(name):
    check = getattr(checks, name)
    assert (check.__name__, name in checks.__all__, bool(check.__doc__)) == (name, True, True)
