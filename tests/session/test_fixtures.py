"""The fixtures, in a user's own tests."""

import pytest

from tests.fakes.nvml import GIB
from tests.support import (
    fake_worker,
    is_running,
    pids_in,
    server_command,
    slow_except,
    stages,
    wait_until,
)

PRELUDE = """
import os, pathlib, signal, time, psutil, pytest

def servers():
    return [int(p) for p in pathlib.Path("pids").read_text().split() if psutil.pid_exists(int(p))]
"""


@pytest.fixture
def run_tests(project):
    def run(code, *arguments, script=None, **settings):
        command = server_command(pid_file=project.path / "pids", **script or {})
        project.configure(engine_command=command, **settings)
        project.write("test_user.py", PRELUDE + code)
        return project.pytest("-W", "error", "--strict-markers", *arguments)

    return run


def loads(project):
    return len(pids_in(project.path / "pids"))


def test_generate_gives_each_prompt_its_own_result_in_order(run_tests):
    code = """
def test_it(warm_engine, gsm8k):
    prompts = ["a" * 90, [{"role": "user", "content": "b"}]]
    texts = [each.text for each in warm_engine.generate(prompts)]
    assert texts == ["I heard " + "a" * 90, "I heard b"]
    good, bad = warm_engine.generate(["fine", "poison"], temperature=1)
    assert (good.error, bad.error[:8], warm_engine.generate([])) == (None, "HTTP 500", [])
    records = gsm8k.records[:5]
    answers = warm_engine.generate(map(gsm8k.request, records))
    assert all(gsm8k.score(a.text, r).correct for a, r in zip(answers, records))
"""
    run_tests(code, script={"per_char": 0.001, "fail_containing": "poison"}).expect(0, "1 passed")


def test_tests_are_ordered_to_keep_loads_few_and_engines_never_overlap(project, run_tests):
    code = """
def test_warm(warm_engine): assert len(servers()) == 1
def test_fresh(fresh_engine): assert len(servers()) == 1 and fresh_engine.start_s > 0.2
@pytest.mark.gpu_engine(max_tokens=7)
def test_marked(warm_engine): assert len(servers()) == 1 and warm_engine.settings.max_tokens == 7
def test_warm_again(warm_engine): assert len(servers()) == 1
def test_parks(warm_engine, engine_factory):
    assert engine_factory().alive and not warm_engine.alive and len(servers()) == 1
"""
    run_tests(code, script={"start_delay": 0.2}).expect(0, "5 passed")
    assert loads(project) == 4
    assert not any(map(is_running, pids_in(project.path / "pids")))


def test_the_warm_engine_comes_back_after_a_test_kills_it(project, run_tests):
    code = """
def test_kills(warm_engine): os.kill(servers()[0], signal.SIGKILL)
def test_next(warm_engine): assert warm_engine.generate(["x"])[0].text
"""
    run_tests(code).expect(0, "2 passed")
    assert loads(project) == 2


OWN_CLIENT = """
import openai, pytest
from pytest_batchgpu import EngineError

def test_it(engine_factory):
    engine = engine_factory()
    with openai.OpenAI(base_url=engine.url, api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == [engine.info.model]
        ask = dict(model=engine.info.model, messages=[{"role": "user", "content": "Hello"}])
        whole = client.chat.completions.create(**ask).choices[0].message.content
        chunks = client.chat.completions.create(**ask, stream=True)
        pieces = [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
        assert whole == "".join(pieces) == engine.generate(["Hello"])[0].text
    engine.stop()
    with pytest.raises(EngineError, match="was stopped"):
        engine.url
"""


@pytest.mark.parametrize("route", ["server", "replicas", "worker", "login"])
def test_every_engine_has_a_url_for_the_openai_client(project, serve, route):
    settings = {
        "server": lambda: {"engine_command": server_command()},
        "replicas": lambda: {"engine_command": server_command(), "replicas": 2},
        "worker": lambda: {"model": "m", "engine_python": fake_worker(project, "quick")},
        "login": lambda: {"url": serve().url.replace("//", "//ada:hunter2hunter2@")},
    }
    project.configure(**settings[route]())
    project.write("test_user.py", OWN_CLIENT)
    project.pytest("-W", "error").expect(0, "1 passed")


def test_caches_are_reset_between_tests(project, serve):
    server = serve()
    project.configure(url=server.url)
    project.write(
        "test_user.py",
        "".join(f"def test_{n}(warm_engine): warm_engine.generate(['x'])\n" for n in "ab"),
    )
    project.pytest().expect(0)
    assert (server.stats["count"], server.stats["cache_hits"]) == (2, 0)


@pytest.mark.parametrize("method", slow_except("signal", of=["signal", "thread"]))
@pytest.mark.parametrize(
    "script", [{"start_delay": 600}, {"delay": 600}], ids=["starting", "running"]
)
def test_pytest_timeout_leaves_no_process(project, run_tests, method, script):
    options = ["-p", "timeout", "--timeout=4", f"--timeout-method={method}"]
    run = run_tests(
        "def test_it(warm_engine): warm_engine.generate(['x'])",
        *options,
        script=script | {"stubborn": True},
    )
    assert (run.status, "Timeout" in run.output, loads(project)) == (1, True, 2)
    wait_until(lambda: not any(map(is_running, pids_in(project.path / "pids"))))


def test_a_failed_start_is_tried_once_and_fails_plainly(project):
    project.configure(
        engine_command=["sh", "-c", "echo $$ >> pids; echo OSError: no disk", "{port}"]
    )
    project.write("test_user.py", "def test_a(warm_engine): pass\ndef test_b(warm_engine): pass\n")
    project.pytest().expect(1, "2 errors", "OSError: no disk")
    assert loads(project) == 1


def test_a_leak_is_reported_against_the_test_that_caused_it(nvml, run_tests):
    code = """
def test_clean(fresh_engine): pass
def test_leaky(fresh_engine): fresh_engine.generate(["x"])
def test_later(fresh_engine): pass
"""
    script = {"gpu_script": nvml.install().script, "gpu_lines": {"1": f"0 used {3 * GIB}"}}
    run = run_tests(code, script=script, release_timeout="0.3s")
    run.expect(1, "3 passed, 1 error", "teardown of test_leaky", "GPU memory leak: 3 GiB")
    assert "Something else already holds 3 GiB of Fake L4" in run.output


def test_memory_that_comes_back_late_is_waited_for(nvml, run_tests):
    code = """
import threading
def test_it(fresh_engine):
    threading.Timer(1, os.system, ["echo 0 used 0 >> nvml.txt"]).start()
"""
    script = {"gpu_script": nvml.install().script, "gpu_lines": {"start": f"0 used {3 * GIB}"}}
    run_tests(code, script=script).expect(0, "1 passed")


def test_xdist_workers_take_turns_on_one_gpu(project, nvml, run_tests):
    nvml.install()
    code = """
@pytest.mark.parametrize("n", range(4))
def test_alone(fresh_engine, n):
    time.sleep(0.5)
    assert len(servers()) == 1
"""
    run_tests(code, "-p", "xdist", "-n2").expect(0, "4 passed")


def test_the_sampler_measures_a_test_and_a_block_without_any_engine(project, nvml):
    nvml.install()
    code = """
def tell(line):
    with open("nvml.txt", "a") as script: print(line, file=script)
def test_it(gpu_sampler, gpu_info):
    time.sleep(0.3)
    tell("0 util 100")
    with gpu_sampler.measure() as block:
        tell("0 used 500")
        time.sleep(0.3)
    tell("0 used 0")
    assert (block.summary.computing_share, block.summary.peak_vram_bytes) == (1, 500)
    assert 0 < gpu_sampler.summary.computing_share < 1
    assert len(gpu_sampler.samples) > len(block.samples) > 2
    assert (gpu_info.driver, gpu_info.gpus[0].name) == ("580.1", "Fake L4")
def test_next(gpu_sampler): assert gpu_sampler.summary.peak_vram_bytes == 0
"""
    project.write("test_user.py", PRELUDE + code)
    project.pytest(env={"CI": "true"}).expect(0, "2 passed")


STUDY = {
    "stage": stages((40, 8)),
    "study": {"chunk_size": 10, "batch_size": 30, "container_start": "5s"},
}


def test_the_study_compares_one_load_with_a_load_for_each_chunk(project, nvml):
    lines = {"start": "0 util 0", "1": "0 util 80", "stop": "0 util 0"}
    script = {
        "gpu_script": nvml.install().script,
        "gpu_lines": lines,
        "delay": 0.3,
        "start_delay": 0.3,
    }
    command = server_command(pid_file=project.path / "pids", **script)
    run = project.gate("--gpu-reuse", engine_command=command, **STUDY).expect(
        0, "Cold start per question"
    )
    warm, fresh = run.report["reuse"]["reuse"], run.report["reuse"]["reload"]
    assert (warm["model_loads"], fresh["model_loads"], loads(project)) == (1, 4, 6)
    assert warm["accuracy"] == fresh["accuracy"] == 1
    assert fresh["wall_clock_s"] > 4 * 5.6 > warm["wall_clock_s"]
    assert fresh["effective_batch_size"] <= 10 < warm["effective_batch_size"] <= 30
    assert 0 < warm["energy_per_correct_j"] < fresh["energy_per_correct_j"]
    assert 0 < fresh["computing_share"] < 0.5
    project.batchgpu("report", "run", "--set=gates.min_reuse_speedup=50").expect(1, "FAIL reuse")


def test_the_study_fails_when_packing_ruins_the_answers(project):
    command = server_command(wrong_beyond_chars=1, and_above=12)
    run = project.gate("--gpu-reuse", engine_command=command, **STUDY)
    assert run.expect(1, "on one warm engine").failed == {("reuse", 1)}


def test_a_cold_compile_cache_is_a_new_folder_for_each_load(project):
    command = [
        "sh",
        "-c",
        'echo "${VLLM_CACHE_ROOT:-usual}" >> caches; exec "$@"',
        "sh",
        *server_command(),
    ]
    study = {"chunk_size": 20, "cold_compile_cache": True}
    project.gate("--gpu-reuse", engine_command=command, stage=stages((40, 8)), study=study).expect(
        0
    )
    assert len(set((project.path / "caches").read_text().split())) == 4
