"""What the plugin adds to a test run that does not use it."""

import statistics
import subprocess
import sys
import time

from tests.benchmarks.common import scratch_project

with scratch_project() as project:
    project.write("test_it.py", "def test_it():\n    pass\n")
    project.write("empty.py", "")  # Naming any plugin makes pytest scan the installed packages.
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def seconds(*plugin):
        began = time.perf_counter()
        command = [sys.executable, "-m", "pytest", "-q", *plugin]
        subprocess.run(command, cwd=project.path, env=project.env, check=True, capture_output=True)
        return time.perf_counter() - began

    pairs = [(seconds("-p", "empty"), seconds("-p", "batchgpu")) for _ in range(30)]
    without, added = (
        statistics.median(a for a, _ in pairs),
        statistics.median(b - a for a, b in pairs),
    )
    print(f"It adds {1000 * added:.0f} ms to a run of {1000 * without:.0f} ms.")
