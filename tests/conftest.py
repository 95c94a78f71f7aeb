import shutil
from contextlib import ExitStack

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

from tests.fakes.nvml import FakeNvml, build_library  # noqa: E402
from tests.fakes.scripted import ScriptedServer  # noqa: E402
from tests.support import DATA, ROOT, FakeServer, Project  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
Project.may_fork = True


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda **script: servers.enter_context(FakeServer(**script))


@pytest.fixture
def scripted():
    with ExitStack() as servers:
        yield lambda reply=None, model="m": servers.enter_context(ScriptedServer(reply, model))


@pytest.fixture(scope="session")
def data():
    if not (DATA / "gsm8k" / "test.jsonl").exists():
        pytest.skip("The GSM8K files and saved outputs are absent: set BATCHGPU_TEST_DATA.")
    return DATA


@pytest.fixture
def replay(serve, data):
    """A server that gives a real model's saved answers to GSM8K, and the settings to use it."""

    def start(outputs, **script):
        questions = data / "gsm8k" / "test.jsonl"
        server = serve(replay=[questions, data / "outputs" / f"{outputs}.jsonl"], **script)
        return server, {"url": server.url, "dataset": questions, "stage": None}

    return start


@pytest.fixture(scope="session")
def saved_runs(tmp_path_factory):
    """A folder of run folders, healthy and faulty, as version 0.2.0 saved them."""
    folder = tmp_path_factory.mktemp("saved")
    shutil.unpack_archive(ROOT / "tests" / "saved" / "0.2.0" / "runs.tar.xz", folder)
    return folder


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(project, nvml_library):
    return FakeNvml(project, nvml_library)
