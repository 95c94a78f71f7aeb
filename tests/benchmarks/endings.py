"""50 engine starts, each ended in one of the ways that a run can end."""

import itertools
import signal
import time

from tests.benchmarks.common import scratch_project
from tests.support import is_running, pids_in, server_command, wait_until

ENDINGS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "signal", "thread"]
TEST = (
    "def test_it(warm_engine):\n    open('started', 'w').close()\n    warm_engine.generate(['x'])\n"
)

with scratch_project() as project:
    project.write("test_it.py", TEST)
    pids, started = project.path / "pids", project.path / "started"
    cases = itertools.cycle(itertools.product(ENDINGS, [True, False]))
    for number, (ending, during_start) in enumerate(itertools.islice(cases, 50), 1):
        script = {"start_delay": 600} if during_start else {"delay": 600}
        project.configure(engine_command=server_command(pid_file=pids, stubborn=True, **script))
        started.unlink(missing_ok=True)
        timeout = ["-p", "timeout", "--timeout=2", f"--timeout-method={ending}"]
        process = project.start("pytest", *(timeout if isinstance(ending, str) else []))
        wait_until(
            lambda n=number, s=during_start: len(pids_in(pids)) == 2 * n and (s or started.exists())
        )
        if not isinstance(ending, str):
            process.send_signal(ending)
        assert project.finish(process).status != 0
    time.sleep(6)
    left = sum(map(is_running, pids_in(pids)))
    print(f"50 starts made {len(pids_in(pids))} processes that ignore SIGTERM; {left} are left.")
    assert not left
