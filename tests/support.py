"""Runs the product as a user does: in a process of its own, in an empty folder."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import tomlkit

from tests.forking import Fork

ROOT = Path(__file__).parent.parent
FAKES = ROOT / "tests" / "fakes"
DATA = Path(os.environ.get("BATCHGPU_TEST_DATA", ROOT.parent / "shared" / "data"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OUTSIDE_INFLUENCES = (
    "CI", "GITHUB_STEP_SUMMARY", "PYTEST_ADDOPTS", "CUDA_VISIBLE_DEVICES", "OPENAI_API_KEY",
    "BATCHGPU_API_KEY", "VLLM_API_KEY", "OPENAI_BASE_URL",
)  # fmt: skip


# A shell starts background jobs with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def stages(*shapes, rehearse=False):
    tables = [{"records": records, "batch_size": size} for records, size in shapes]
    tables[-1]["rehearse"] = rehearse
    return tables


def slow_except(*quick, of):
    """Parameters, of which only the ``quick`` ones are in the default run."""
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.slow) for each in of]


def server_command(port="{port}", **script):
    return [sys.executable, str(FAKES / "server.py"), str(port), json.dumps(script, default=str)]


def stepping_server(**card):
    return FakeServer([sys.executable, str(FAKES / "stepping_server.py"), json.dumps(card)])


def fake_worker(project, mode):
    """An ``engine_python`` that runs the stand-in worker, whatever script it is given."""
    command = shlex.join([sys.executable, "-P", str(FAKES / "worker.py"), mode])
    python = project.write("python", f"#!/bin/sh\nexec {command}\n")
    python.chmod(0o755)
    return python


class FakeServer:
    def __init__(self, command=None, **script):
        command = list(map(str, command or server_command(0, **script)))
        if Project.may_fork:
            self.process = Fork(command[1:], cwd=Path.cwd(), env={**os.environ}, with_stderr=False)
        else:
            quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self.process = subprocess.Popen(command, **quiet)
        self.origin = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.url = f"{self.origin}/v1"

    @property
    def stats(self):
        with urllib.request.urlopen(f"{self.origin}/stats") as response:
            return json.load(response)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    def __repr__(self):
        return f"<exit {self.status}>\n{self.output}"

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def records(self):
        return read_jsonl(self.folder / "records.jsonl")

    @property
    def failed(self):
        """The gates that failed or were inconclusive."""
        gates = self.report["gates"]
        return {(g["name"], g["stage"]) for g in gates if g["verdict"] in ("fail", "inconclusive")}

    def gate(self, name, stage=1):
        [found] = [g for g in self.report["gates"] if (g["name"], g["stage"]) == (name, stage)]
        return found

    def expect(self, status, *phrases):
        __tracebackhide__ = True
        assert self.status == status, self.output
        assert "Traceback (most" not in self.output.replace("| Traceback", ""), self.output
        for phrase in phrases:
            assert phrase in self.output, f"{phrase!r} is not in:\n{self.output}"
        return self


class Project:
    """A user's folder."""

    may_fork = False
    """Whether servers, and programs that only run to their end, may be forks. Not in benchmarks."""

    def __init__(self, path):
        self.path = path
        self.launcher = []
        """A command that each program is started through."""
        self.env = {k: v for k, v in os.environ.items() if k not in _OUTSIDE_INFLUENCES}
        # Other installed plugins only slow each start. A test that needs one names it with -p.
        self.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "BATCHGPU_LOCK_DIR": str(path)}
        self.env["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU would change what the tests expect.
        self._usual_env = dict(self.env)

    def write(self, name, content):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def configure(self, **settings):
        """Practice questions in two small stages, unless the settings say otherwise."""
        settings = {"dataset": "practice", "stage": stages((20, 4), (40, 16))} | settings
        plain = json.loads(json.dumps(settings, default=str))
        table = {key: value for key, value in plain.items() if value is not None}
        self.write("pyproject.toml", tomlkit.dumps({"tool": {"batchgpu": table}}))
        return len(settings["stage"] or range(4))

    def gate(self, *arguments, out="run", env=None, **settings):
        """``pytest --gpu-stage`` through every stage."""
        last = self.configure(**settings)
        return self.pytest(f"--gpu-stage={last}", f"--gpu-out={out}", *arguments, out=out, env=env)

    def pytest(self, *arguments, out="run", env=None):
        return self._run("pytest", arguments, out, env)

    def batchgpu(self, *arguments, out="run", env=None):
        return self._run("batchgpu", arguments, out, env)

    def start(self, program, *arguments, env=None, **options):
        return subprocess.Popen(
            [*self.launcher, sys.executable, *_as_a_module(program, arguments)],
            cwd=self.path,
            env=self.env | (env or {}),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options},
        )

    def finish(self, process, out="run"):
        try:
            output, _ = process.communicate()
        finally:
            process.kill()
        return Finished(process.returncode, output, self.path / out)

    def _run(self, program, arguments, out, env):
        # Python and its libraries read some variables only as they load.
        if self.may_fork and not (env or self.launcher) and self.env == self._usual_env:
            fork = Fork(_as_a_module(program, arguments), cwd=self.path, env=self.env)
            return self.finish(fork, out)
        return self.finish(self.start(program, *arguments, env=env), out)


def _as_a_module(program, arguments):
    module = ["pytest", "-p", "batchgpu"] if program == "pytest" else ["pytest_batchgpu"]
    return ["-m", *module, *map(str, arguments)]


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def pids_in(file):
    return [int(word) for word in file.read_text().split()] if file.exists() else []
