import os
import signal
import sys
from pathlib import Path

import psutil
import uvloop

from pytest_batchgpu.machine.child import Child, SpawnOptions, fill_command
from tests.support import is_running, pids_in, wait_until


def test_a_value_stays_one_argument_whatever_it_holds():
    values = {"model": "my model; rm -rf {port}", "port": 1}
    assert fill_command("serve --model={model} '{\"a\": 1}' {port}", values) == [
        "serve",
        "--model=my model; rm -rf {port}",
        '{"a": 1}',
        "1",
    ]


def test_a_daemon_and_the_temporary_folder_end_with_the_command(tmp_path):
    script = 'touch "$TMPDIR/spill"; setsid sleep 600 & echo $! > pid; exit 3'
    child = Child(
        ["sh", "-c", script], SpawnOptions(tmp_path / "log", cwd=str(tmp_path), temp_root=tmp_path)
    )
    assert uvloop.run(child.wait()) == 3
    assert not is_running(pids_in(tmp_path / "pid")[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "pid"]
    uvloop.run(child.stop())


def test_a_job_keeps_its_grace_period_when_its_wrapper_dies(tmp_path):
    job = (
        "import signal, time\n"
        "signal.signal(15, lambda *_: (time.sleep(0.3), print('saved'), exit()))\n"
        "print('ready'); time.sleep(600)"
    )
    log = tmp_path / "log"
    child = Child(["sh", "-c", '"$0" -c "$1"; true', sys.executable, job], SpawnOptions(log))
    wait_until(log.read_text)
    child.send(signal.SIGTERM)
    uvloop.run(child.wait())
    assert log.read_text().split() == ["ready", "saved"]
    assert child.how_it_ended() == "was ended by SIGTERM"
    uvloop.run(child.stop())


def test_a_log_gets_each_line_and_progress_bar_at_once_without_secrets(tmp_path):
    script = r"printf 'key hunt'; sleep 0.2; printf 'er2\n43%%\r'; sleep 600"
    log = tmp_path / "log"
    child = Child(["sh", "-c", script], SpawnOptions(log, secrets=["hunter2"]))
    try:
        wait_until(lambda: log.read_bytes().endswith(b"\r"))
    finally:
        uvloop.run(child.stop())
    assert log.read_bytes() == b"key ***\n43%\r"


HOLDS_SHARED_MEMORY = """
import signal, time
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = SharedMemory(create=True, size=1)
print(memory.name)
time.sleep(600)
"""


def test_a_tree_that_has_to_be_killed_leaves_no_shared_memory(tmp_path):
    log = tmp_path / "log"
    child = Child([sys.executable, "-c", HOLDS_SHARED_MEMORY], SpawnOptions(log))
    try:
        wait_until(lambda: log.read_text().endswith("\n"))
        memory = Path("/dev/shm", log.read_text().strip())
        assert memory.exists()
    finally:
        uvloop.run(child.stop())
    assert child.how_it_ended().startswith("was ended by SIGKILL")
    assert not memory.exists()


BIND_AS_VLLM_DOES = """
import os, socket, uuid
folder = os.environ.get("VLLM_RPC_BASE_PATH", os.environ["TMPDIR"])
socket.socket(socket.AF_UNIX).bind(f"{folder}/{uuid.uuid4()}")
assert os.listdir(os.environ["TMPDIR"])
"""


def test_vllms_sockets_fit_under_a_long_temporary_folder(tmp_path):
    (root := tmp_path / ("x" * 70)).mkdir()
    spawn = SpawnOptions(tmp_path / "log", temp_root=root)
    child = Child([sys.executable, "-c", BIND_AS_VLLM_DOES], spawn)
    assert uvloop.run(child.wait()) == 0, child.log_tail()
    uvloop.run(child.stop())


def test_a_signal_to_the_guard_leaves_the_parent_its_grace(tmp_path):
    child = Child(["sleep", "600"], SpawnOptions(tmp_path / "log"))
    try:
        wait_until(psutil.Process(child.pid).children)
        os.kill(child.pid, signal.SIGTERM)
        assert uvloop.run(child.wait(0.5)) is None
    finally:
        uvloop.run(child.stop())
