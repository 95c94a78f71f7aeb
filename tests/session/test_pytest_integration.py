"""The plugin among pytest's own options and other plugins."""

import threading

import numpy  # noqa: F401 (it cannot load twice, and pytester unloads what a run imports)
import pytest

from tests.support import server_command

USER_GATE = """
import pytest

@pytest.mark.gpu_gate
def test_small_batches(stage_evidence):
    assert stage_evidence.main.batch_size < 10, "too large for my taste"
"""


def test_the_users_own_tests_do_not_run(project, serve):
    project.write("tests/test_mine.py", "raise SystemExit('collected')")
    project.write("pytest.ini", "[pytest]\ntestpaths = tests\npython_functions = check_*\n")
    project.gate("-v", url=serve().url).expect(
        0, "batchgpu/test_accuracy.py::test_accuracy[stage2]"
    )


def test_collect_only_shows_the_steps_and_starts_nothing(project):
    pids = project.path / "pids"
    run = project.gate("--collect-only", engine_command=server_command(pid_file=pids), stage=None)
    run.expect(
        0,
        "bridge: 50 records at batch 50",
        "reference: 819 records at batch 50",
        "test_resume[stage3]",
    )
    assert not pids.exists()
    assert not run.folder.exists()


@pytest.mark.parametrize(
    "narrowing",
    [
        ["-k", "not latency"],
        ["--deselect", "batchgpu/test_latency.py::test_latency[stage2]"],
        ["batchgpu/test_accuracy.py::test_accuracy[stage2]"],
        ["--lf"],
    ],
    ids=["-k", "--deselect", "pasted id", "--lf"],
)
def test_a_narrowed_run_is_partial_and_fails_in_ci(project, serve, narrowing):
    url = serve().url
    assert project.gate(*narrowing, url=url).expect(0).report["verdict"] == "partial"
    project.batchgpu("report", "run").expect(0, "PARTIAL")
    project.gate(url=url, baseline="run", out="next").expect(4, "partial run")
    project.gate(*narrowing, url=url, env={"CI": "true"}).expect(1, "allow_partial")


def test_ci_can_allow_a_partial_run(project, serve):
    run = project.gate("-k", "stage1", url=serve().url, allow_partial=True, env={"CI": "1"})
    assert run.expect(0).report["verdict"] == "partial"


def test_gates_that_a_conftest_skips_are_not_a_pass(project, serve):
    hook = "def pytest_collection_modifyitems(items):\n    for i in items: i.add_marker('skip')\n"
    project.write("conftest.py", hook)
    run = project.gate(url=serve().url, env={"CI": "true"}).expect(1)
    assert run.report["verdict"] == "partial"
    project.batchgpu("compare", "run", "run").expect(4, "partial run")


def test_two_runs_in_one_process_share_nothing(pytester, serve):
    options = ["--gpu-stage=1", "--gpu-dataset=practice", "-p", "no:randomly"]
    before = set(threading.enumerate())
    pytester.inline_run(*options, f"--gpu-url={serve().url}").assertoutcome(passed=8, skipped=2)
    failing = pytester.inline_run(*options, f"--gpu-url={serve(wrong_share=1).url}")
    failing.assertoutcome(passed=7, skipped=2, failed=1)
    assert set(threading.enumerate()) <= before


def test_a_shuffle_does_not_disturb_the_stages(project, serve):
    project.write("conftest.py", "def pytest_collection_modifyitems(items):\n    items.reverse()\n")
    run = project.gate("-p", "randomly", url=serve().url).expect(0, "randomly-seed")
    assert run.gate("accuracy_drop", 2)["verdict"] == "pass"


def test_strict_options_raise_no_warning(project):
    options = [
        "-W",
        "error",
        "--strict-markers",
        "-p",
        "no:cacheprovider",
        "-p",
        "timeout",
        "--timeout=500",
    ]
    stage = [{"records": 12, "batch_size": 4, "rehearse": True}]
    run = project.gate(*options, engine_command=server_command(), stage=stage, job={"schedules": 6})
    assert "warning" not in run.expect(0).output.lower()
    assert sorted(path.name for path in project.path.iterdir() if path.is_dir()) == ["run"]


@pytest.mark.parametrize("route", ["path", "setting"])
def test_a_users_test_joins_each_stage_as_a_gate(project, serve, route):
    project.write("my_gates.py", USER_GATE)
    arguments, files = (["my_gates.py"], []) if route == "path" else ([], ["my_gates.py"])
    run = project.gate(*arguments, url=serve().url, gate_files=files).expect(1, "for my taste")
    assert run.gate("small_batches", 1)["verdict"] == "pass"
    assert run.failed == {("small_batches", 2)}
    project.batchgpu("report", "run").expect(1, "small_batches")


def test_a_users_gate_that_never_ran_is_not_forgotten(project, serve):
    project.write("my_gates.py", USER_GATE)
    settings = {"url": serve().url, "gate_files": ["my_gates.py"], "gates": {"max_p99": "1ms"}}
    project.gate("-x", "--gpu-stage=1", **settings).expect(1)
    project.batchgpu("report", "run", "--set=gates.max_p99=1m").expect(
        0, "PARTIAL", "small_batches"
    )
    project.write("my_gates.py", "import pytest\npytest.importorskip('missing')\n" + USER_GATE)
    project.gate(**settings).expect(4, "gave no gate")


WHOLE_TEXTS = """
@pytest.mark.gpu_gate
def test_mine(stage_evidence, gpu_workload, gsm8k):
    assert gsm8k is gpu_workload
    questions = {record.id: record.question for record in gpu_workload}
    answers = stage_evidence.transcripts()
    assert [a.id for a in answers] == [o.id for o in stage_evidence.main.outcomes]
    assert all(a.prompt.startswith("Be brief.") for a in answers)
    assert all(a.prompt.endswith(questions[a.id]) for a in answers)
    assert {a.text for a in answers} == {"well " * 100 + "#### 1"}
"""


def test_a_users_gate_reads_whole_prompts_and_answers(project, serve):
    project.write("mine.py", "import pytest\n" + WHOLE_TEXTS)
    settings = {
        "prompt": {"system": "Be brief."},
        "gates": {"min_accuracy": 0, "max_same_answer": 1},
    }
    run = project.gate("mine.py", url=serve(answer="well " * 100 + "#### 1").url, **settings)
    assert run.expect(0).gate("mine", 2)["verdict"] == "pass"


SKIPS = {
    "a call": "def test_mine(stage_evidence):\n    pytest.skip('no licence')",
    "a marker": "@pytest.mark.skipif(True, reason='no licence')\ndef test_mine(): pass",
    "one stage": "def test_mine(stage_evidence):\n    stage_evidence.is_last and pytest.skip()",
    "xfail": "@pytest.mark.xfail\ndef test_mine():\n    assert False",
    "after a pass": "def test_mine(gpu_judge):\n    gpu_judge(FINE)\n    pytest.skip()",
    "the file": "pytest.importorskip('missing')\ndef test_mine(): pass",
    "every verdict": "def test_mine(gpu_judge): gpu_judge(Verdict(verdict='skip', message=''))",
}
GATE_FILE = """
import pytest
from pytest_batchgpu import Verdict, checks
pytestmark = pytest.mark.gpu_gate
FINE, BROKEN = checks.at_most("It", 1, 2), checks.at_most("It", 3, 2)
"""


@pytest.mark.parametrize("code", SKIPS.values(), ids=SKIPS)
def test_a_skipped_gate_of_the_users_makes_the_run_partial(project, serve, code):
    project.write("mine.py", GATE_FILE + code)
    run = project.gate("mine.py", url=serve().url, env={"CI": "true"})
    assert "mine" in run.expect(1, "PARTIAL", "allow_partial").report["reason"]
    project.batchgpu("report", "run").expect(0, "PARTIAL")
    project.batchgpu("compare", "run", "run").expect(4, "partial run")


def test_a_skipped_folder_of_gates_makes_the_run_partial(project, serve):
    project.write("tests/gpu/conftest.py", "import pytest\npytest.importorskip('missing')")
    project.write("tests/gpu/test_mine.py", USER_GATE)
    project.gate("tests", url=serve().url, env={"CI": "true"}).expect(1, "PARTIAL", "tests/gpu")


@pytest.mark.parametrize("body", ["assert BROKEN", "return BROKEN", "return BROKEN and FINE"])
def test_a_failing_verdict_cannot_be_lost(project, serve, body):
    project.write("mine.py", f"{GATE_FILE}def test_mine():\n    {body}")
    run = project.gate("mine.py", url=serve().url).expect(1, "It is 3, above the limit")
    assert run.failed == {("mine", 1)}


def test_a_users_gate_may_have_nothing_to_judge_at_one_stage(project, serve):
    code = """
def test_mine(stage_evidence, gpu_judge):
    gpu_judge(checks.accuracy_drop(stage_evidence))
"""
    project.write("mine.py", GATE_FILE + code)
    run = project.gate("mine.py", url=serve().url, env={"CI": "true"}).expect(0, "PASS")
    assert [run.gate("mine", n)["verdict"] for n in (1, 2)] == ["skip", "pass"]


def test_a_users_gate_is_skipped_outside_a_staged_run(project):
    project.write("test_gates.py", USER_GATE)
    project.pytest("-rs").expect(0, "pass --gpu-stage")


def test_a_failing_test_beside_the_gates_fails_the_verdict(project, serve):
    project.write("test_other.py", "def test_other():\n    assert False\n")
    assert project.gate("test_other.py", url=serve().url).expect(1).report["verdict"] == "fail"


def test_merely_installed_it_imports_nothing_heavy(project):
    project.may_fork = False
    heavy = [
        "numpy",
        "aiohttp",
        "msgspec",
        "psutil",
        "pynvml",
        "datasets",
        "hypothesis",
        "jinja2",
        "uvloop",
        "filelock",
    ]
    project.write(
        "test_it.py",
        f"import sys\ndef test_it():\n    assert not {set(heavy)} & set(sys.modules)\n",
    )
    project.pytest("-W", "error").expect(0, "1 passed")
