"""A job as one step of a pipeline."""

import asyncio
import signal

import pyarrow.parquet
import pytest

from pytest_batchgpu import BatchGpuError, run_batch
from tests.fakes.scripted import chat
from tests.night.batches import sums
from tests.support import read_jsonl


def test_run_batch_is_the_same_job_and_one_table_feeds_the_next(project, scripted):
    source, first, second = (project.path / name for name in ("in.jsonl", "a.csv", "b.parquet"))
    project.write("in.jsonl", sums(3))
    server = scripted()
    handler = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    status = run_batch(source, first, url=server.url, settings={"sampling": {"seed": 7}})
    assert (status.exit_status, status.done, server.bodies[0]["seed"]) == (0, 3, 7)
    assert handler == (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))

    settings = {"prompt.template": 'Check "{output}"'}
    with pytest.raises(BatchGpuError, match="Set output_prefix"):
        run_batch(first, second, url=server.url, settings=settings)

    async def in_a_notebook():
        return run_batch(first, second, url=server.url, settings=settings | {"output_prefix": "b_"})

    assert asyncio.run(in_a_notebook()).exit_status == 0
    row = pyarrow.parquet.read_table(second).to_pylist()[0]
    assert row["b_output"] == f'About Check "{row["output"]}"'
    project.batchgpu("audit", "--input=a.csv", "--output=b.parquet").expect(0, "Clean")


def test_a_system_message_can_use_columns_and_other_braces_stay(project, scripted, run):
    project.write("in.jsonl", sums(1, first=9))
    system = 'Shelf {shelf}, not {{shelf}}: {"a": {b}}'
    run(server := scripted(), f"--set=prompt.system={system}").expect(0, "columns shelf, question")
    assert server.bodies[0]["messages"][0]["content"] == 'Shelf 2, not {shelf}: {"a": {b}}'


@pytest.mark.parametrize(
    "reply", [chat("<think>Hm.</think>Yes"), chat("Yes", reasoning_content="Hm.")], ids=str
)
def test_a_thought_gets_its_own_column(project, scripted, run, reply):
    project.write("in.jsonl", sums(1))
    run(scripted(lambda *_: reply)).expect(0)
    [row] = read_jsonl(project.path / "out.jsonl")
    assert (row["output"], row["thought"]) == ("Yes", "Hm.")


def test_several_samples_are_a_list(project, scripted, run):
    project.write("in.jsonl", sums(2))
    server = scripted(
        lambda *_: chat("A") | {"choices": chat("A")["choices"] + chat("B")["choices"]}
    )
    run(server, "--set=sampling.n=2").expect(4, "Set sampling.temperature above 0")
    run(server, "--set=sampling.n=2", "--set=sampling.temperature=1").expect(0)
    assert [row["output"] for row in read_jsonl(project.path / "out.jsonl")] == [["A", "B"]] * 2
