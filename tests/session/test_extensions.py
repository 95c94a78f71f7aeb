"""Another package's engine, gate and scorer, really installed with pip."""

import json
import shutil
import subprocess
import sys

import pytest

from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.stage import StageEvidence
from tests.night.batches import batch
from tests.support import FAKES, ROOT, read_jsonl, stages

GATE_ON = {"no_apologies": {}}
FLUSTERED = {"abacus": {"flustered_above": 4, "delay": "20ms"}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("acme")
    source = shutil.copytree(ROOT / "docs" / "examples" / "acme", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, f"--target={folder / 'site'}", source], check=True)
    return folder / "site"


def add_to_path(project, folder):
    project.env["PYTHONPATH"] = f"{folder}:{project.env.get('PYTHONPATH', '')}".rstrip(":")


@pytest.fixture
def acme(project, installed):
    add_to_path(project, installed)
    return project


def another_package(project, group, name, code):
    """The two files that make a package of one entry point, as pip would leave them."""
    project.write(f"site/{name}_code.py", code)
    project.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    points = f"[batchgpu.{group}]\n{name} = {name}_code:it\n"
    project.write(f"site/{name}-1.dist-info/entry_points.txt", points)
    add_to_path(project, project.path / "site")


def test_a_rehearsal_runs_on_its_engine_scorer_and_gate(acme):
    run = acme.gate(
        "-v",
        engine="abacus",
        scorer="nearly",
        extensions=GATE_ON | {"nearly": {"within": 0.5}, "abacus": {"delay": "30ms"}},
        stage=stages((20, 4), (40, 16), rehearse=True),
        job={"schedules": 0},
    )
    run.expect(0, "batchgpu: PASS", "batchgpu/test_extensions.py::test_no_apologies[stage2]")
    assert run.gate("no_apologies", 2)["verdict"] == run.gate("resume", 2)["verdict"] == "pass"
    assert run.report["stages"][1]["correct"] == 40
    assert run.report["stages"][1]["latency_s"]["p50"] > 0.025
    assert run.report["fingerprint"]["engine_args"] == {"delay": "30ms"}
    assert run.report["fingerprint"]["scorer"].startswith("nearly ")


def test_its_gate_fails_for_its_own_reason_and_is_judged_again(acme):
    run = acme.gate(engine="abacus", extensions=GATE_ON | FLUSTERED)
    run.expect(1, "The share of apologies is", "The share without an apology fell")
    assert run.failed == {("no_apologies", 2)}

    looser = acme.batchgpu("report", "run", "--set=extensions.no_apologies.max_share=100%")
    assert "share of apologies" not in looser.expect(1, "without an apology fell").output
    acme.batchgpu("report", "run", "--set=extensions.abacus.delay=1").expect(4, "a new run")

    del acme.env["PYTHONPATH"]
    acme.batchgpu("report", "run").expect(1, "FAIL no_apologies", "its saved verdicts stand")
    acme.batchgpu("report", "run", "--set=extensions.no_apologies.max_share=1").expect(4, "Install")


def test_its_gate_is_off_until_its_table_is_there_and_then_shares_the_budget(acme):
    run = acme.gate(engine="abacus").expect(0, "The installed gate no_apologies is off")
    saved = read_run(run.folder)
    level = Judge.of(StageEvidence(saved, 2)).level
    again = acme.batchgpu("report", "run", "--set=extensions.no_apologies={}").expect(0)
    assert again.gate("no_apologies", 2)["verdict"] == "pass"
    on = acme.gate(engine="abacus", extensions=GATE_ON).expect(0)
    assert Judge.of(StageEvidence(read_run(on.folder), 2)).level < level


def test_batchgpu_run_drives_its_engine(acme):
    acme.write("in.jsonl", batch(5))
    acme.batchgpu("run", "--input=in.jsonl", "--output=out.jsonl", "--engine=abacus").expect(0)
    assert "move the beads" in json.dumps(read_jsonl(acme.path / "out.jsonl")[0])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("extensions.no_apologies.max_shar=0.1", "Did you mean max_share?"),
        ("extensions.no_apologies.max_share=7", "extensions.no_apologies.max_share is wrong"),
        ("extensions.abacus.delay=soon", "write a duration"),
        ("extensions.no_apology={}", "Did you mean no_apologies?"),
        ("engine=abbacus", "Did you mean abacus?"),
    ],
)
def test_its_wrong_settings_are_refused_like_ours(acme, assignment, message):
    acme.gate(f"--gpu-set={assignment}", engine="abacus").expect(4, message)


def test_a_gate_whose_package_is_missing_is_not_dropped(project, serve):
    project.gate(url=serve().url, extensions=GATE_ON).expect(4, "No installed package has")


GATE = "from pytest_batchgpu import checks\n@checks.gate()\ndef it(stage):\n    "


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("import missing_module", 4, "cannot be imported: ModuleNotFoundError"),
        ("def it(stage): pass", 4, "is no Gate"),
        (GATE + "return True", 1, "Make it return a Verdict"),
        (GATE + "return {}['key']", 1, "KeyError"),
        (GATE + "return checks.no_drop(stage, bool, what='It')", 1, "Pass tests=1"),
        (GATE + "return checks.all_of([])", 1, "nothing to judge"),
        (GATE + "raise SystemExit(0)", 1, "SystemExit"),
        (GATE.replace("gate()", "gate(applies=lambda s: s.main)") + "pass", 4, "cannot say which"),
    ],
    ids=[
        "import",
        "not a gate",
        "no verdict",
        "raises",
        "undeclared test",
        "empty",
        "exit",
        "applies",
    ],
)
def test_a_broken_gate_never_passes(project, serve, code, status, message):
    another_package(project, "gates", "broken", code)
    project.gate(url=serve().url, extensions={"broken": {}}).expect(status, message)
    if status == 1:
        project.batchgpu("report", "run").expect(1, message)


def test_a_gate_that_applies_to_no_stage_is_listed(project, serve):
    code = GATE.replace("gate()", "gate(applies=lambda stage: stage.plan.rehearse)") + "pass"
    another_package(project, "gates", "late", code)
    project.gate(url=serve().url, extensions={"late": {}}).expect(
        0, "late passes: it applies to no stage"
    )


ENGINE = """
import asyncio, collections
from pytest_batchgpu import Completion, Engine, EngineInfo, EngineKind

class Working(Engine):
    def __init__(self, setup):
        self.seen = collections.Counter()
    async def start(self):
        return EngineInfo(model="m")
    async def complete(self, body):
        await asyncio.sleep(0.05)
        return Completion(text="#### 1", finish_reason="stop", latency_s=0.0001)

class Mine(Working):
    %s

it = EngineKind(Mine, local=False)
"""
BROKEN_ENGINES = {
    "no info": ("async def start(self): pass", "start returned a wrong NoneType"),
    "bytes": ("async def complete(self, _): return Completion(text=b'1')", "got `bytes`"),
    "raises": ("async def complete(self, _): return {}['key']", "complete raised KeyError"),
    "exits": ("async def complete(self, _): raise SystemExit(0)", "complete raised SystemExit"),
    "hangs": ("async def gauges(self): await asyncio.sleep(600)", "gauges did not return"),
    "its own clock": ("async def stop(self): raise OSError", "above gates.max_p99"),
}


@pytest.mark.parametrize(("method", "message"), BROKEN_ENGINES.values(), ids=BROKEN_ENGINES)
def test_a_broken_engine_fails_with_its_method_named(project, method, message):
    another_package(project, "engines", "mine", ENGINE % method)
    limits = {"min_accuracy": 0, "max_p99": "10ms"}
    run = project.gate(engine="mine", stall_timeout="2s", gates=limits).expect(1, message)
    assert (run.folder / "report.html").exists()


def test_a_job_retries_an_engines_error(project):
    flaky = """async def complete(self, body):
        self.seen[str(body)] += 1
        return Completion(error="") if self.seen[str(body)] < 2 else await super().complete(body)"""
    another_package(project, "engines", "mine", ENGINE % flaky)
    project.write("in.jsonl", batch(5))
    files = ["--input=in.jsonl", "--output=out.jsonl"]
    project.batchgpu("run", *files, "--engine=mine").expect(0, "5 done")


SERVER = f"""
import dataclasses, json, sys
from pytest_batchgpu import EngineKind, ServerEngine

@dataclasses.dataclass
class Options:
    api_key: str

def build(setup):
    key = setup.options.api_key
    server = [sys.executable, {str(FAKES / "server.py")!r}]
    script = json.dumps(dict(key=key))
    return ServerEngine(setup, lambda port: [*server, str(port), script], key=key)

it = EngineKind(build, options=Options)
"""


def test_a_server_engine_is_a_few_lines_and_its_secrets_stay_out_of_the_run(project):
    another_package(project, "engines", "mine", SERVER)
    settings = {"engine": "mine", "model": "fake-model"}
    project.gate(**settings).expect(4, "missing required field api_key")
    run = project.gate(extensions={"mine": {"api_key": "hunter2hunter2"}}, **settings).expect(0)
    assert run.gate("batch_size", 2)["observed"] == 16
    assert not any("hunter2" in file.read_text() for file in run.folder.iterdir())
