"""What the default stage 3 costs on the simulated L4.

It needs the variables of ``tox -e sim``, and takes about 10 minutes at speed 1.
"""

import os
import shlex
import time

from pytest_batchgpu.evidence.reader import read_run
from tests.benchmarks.common import scratch_project, show, vllm_python
from tests.support import DATA


def seconds(project):
    project.launcher = shlex.split(os.environ["BATCHGPU_TEST_SIM_GPU"])
    project.configure(
        model="Qwen/Qwen2.5-7B-Instruct",
        engine_python=vllm_python(),
        dataset=DATA / "gsm8k" / "test.jsonl",
        stage=None,
    )
    began = time.monotonic()
    finished = project.pytest("--gpu-stage=3", "--gpu-out=run").expect(0)
    whole, run = time.monotonic() - began, read_run(finished.folder)
    print(finished.output, finished.gate("fidelity", 3)["message"], flush=True)
    steps = [step for stage in run.stages for step in stage.steps]
    return {
        "after the load": whole - run.start_s,
        "scoring": sum(stage.scoring_s for stage in run.stages),
        "the ramp's steps": sum(step.elapsed_s for step in steps if step.kind.in_ramp),
        "long inputs and their control": sum(s.elapsed_s for s in steps if "long" in s.name),
        "the crash test": sum(trial.elapsed_s for trial in run.stages[-1].resume.trials),
    }


with scratch_project() as scratch:
    spent = seconds(scratch)
show(["", "seconds"], *([name, f"{value:.1f}"] for name, value in spent.items()))
