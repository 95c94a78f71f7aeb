"""Wrong settings exit 4 with the cause and the fix, before any engine starts."""

import pytest

from tests.support import server_command

CASES = {
    "misspelt": (["--gpu-set=gates.min_acuracy=0.8"], "Did you mean min_accuracy?"),
    "no such engine": (["--gpu-engine=vlm"], "Did you mean vllm?"),
    "no such stage": (["--gpu-stage=9"], "from 1 to 2"),
    "stage 0": (["--gpu-stage=0"], "There is no stage 0"),
    "no dataset": (["--gpu-dataset=missing.jsonl"], "Cannot read missing.jsonl"),
    "unreachable dataset": (["--gpu-dataset=gsm8k"], "use the dataset practice"),
    "xdist": (["-p", "xdist", "-n2"], "Remove -n"),
    "no config": (["--gpu-config=missing.toml"], "Cannot read"),
    "no baseline": (["--gpu-baseline=nowhere"], "is not a baseline"),
    "foreign folder": (["--gpu-out=."], "not a run's"),
    "no gate": (["batchgpu/test_nothing.py"], "There is no gate"),
    "job": (["--gpu-set=job.command=python job.py {input}"], "has no {output}"),
    "no program": (["--gpu-set=job.command=nightly {input} {output}"], "not a program"),
}


@pytest.mark.parametrize(("arguments", "message"), CASES.values(), ids=CASES)
def test_refused(project, arguments, message):
    pids = project.path / "pids"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(project.path / "hf")}
    run = project.gate(*arguments, engine_command=server_command(pid_file=pids), env=offline)
    assert run.expect(4, message).output.count("ERROR") == 1
    assert not pids.exists()


def test_a_model_that_the_server_lacks(project, serve):
    server = serve(models=["a", "b"])
    project.gate(url=server.url).expect(4, "serves a, b", "--gpu-model")
    assert (
        project.gate(url=server.url, model="c").expect(4, "does not serve c").report["verdict"]
        == "fail"
    )
    assert server.stats["count"] == 0


@pytest.mark.parametrize(
    ("arguments", "env"),
    [([], {"CI": "true"}), (["--gpu-set=gates.min_accuracy=0.9"], {})],
    ids=["CI", "configured"],
)
def test_the_demo_never_stands_in(project, nvml, arguments, env):
    nvml.absent()
    project.pytest("--gpu-stage=1", *arguments, env=env).expect(4, "no NVIDIA driver", "--gpu-demo")


def test_a_scorer_that_raises_loses_no_text(project, serve):
    project.write("mine.py", "def score(output, answer):\n    return {}[answer]\n")
    run = project.gate(url=serve().url, scorer="mine:score").expect(
        4, "KeyError", "mine.py, line 2", "record "
    )
    assert sum("####" in record["text"] for record in run.records) == 20
    assert run.report["verdict"] == "fail"
