"""What the plugin, and the plugins of its dependencies, add to a test run that uses none."""

import importlib.metadata
import statistics
import subprocess
import sys
import time

from tests.benchmarks.common import scratch_project

INSTALLED = {plugin.name for plugin in importlib.metadata.entry_points(group="pytest11")}
CASES = {
    "the plugin": {"batchgpu"},
    "its dependencies' plugins": {"anyio", "huggingface_hub", "hypothesispytest"},
}

with scratch_project() as project:
    project.write("test_it.py", "def test_it():\n    pass\n")
    for variable in ("PYTHONDONTWRITEBYTECODE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        project.env.pop(variable, None)

    def milliseconds(plugins):
        command = [
            sys.executable,
            "-m",
            "pytest",
            *(f"-pno:{name}" for name in INSTALLED - plugins),
        ]
        began = time.perf_counter()
        subprocess.run(command, cwd=project.path, env=project.env, check=True, capture_output=True)
        return 1000 * (time.perf_counter() - began)

    for name, plugins in CASES.items():
        pairs = [(milliseconds(set()), milliseconds(plugins)) for _ in range(60)]
        without = statistics.median(a for a, _ in pairs)
        added = statistics.median(b - a for a, b in pairs)
        print(f"{name}: {added:.0f} ms on a run of {without:.0f} ms")
