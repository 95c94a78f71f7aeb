"""The CPU that sampling takes, with an engine's process tree and the NVML stand-in."""

from tests.benchmarks.common import scratch_project
from tests.fakes.nvml import FakeNvml, build_library
from tests.support import server_command

TEST = """
import time
def test_it(warm_engine, gpu_sampler):
    waits = {"idle": lambda: time.sleep(15), "under load": lambda: warm_engine.generate(["x"])}
    for name, wait in waits.items():
        cpu, began = time.process_time(), time.monotonic()
        wait()
        print(f"{name}: {(time.process_time() - cpu) / (time.monotonic() - began):.2%} of a core")
"""

with scratch_project() as project:
    FakeNvml(project, build_library(project.path)).install()
    project.configure(engine_command=server_command(delay=15, stubborn=True))
    project.write("test_it.py", TEST)
    print(project.pytest("-sq").expect(0).output)
