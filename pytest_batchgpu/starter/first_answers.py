"""Starts an engine, has it answer a few records, and shows what came back."""

import asyncio
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

import uvloop

from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.engines.timeouts import start_in_time
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo, Nvml
from pytest_batchgpu.rig.defaults import resolve
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

_SHOWN_CHARS = 600


def ask(settings: Settings, requests: Sequence[Request]) -> tuple[EngineInfo, list[Answer]]:
    machine = GpuInfo() if settings.url else Nvml().info
    settings = resolve(settings, machine)

    async def on_an_engine(log: Path) -> tuple[EngineInfo, list[Answer]]:
        engine = build_engine(settings, SpawnOptions(log), machine)
        try:
            info = await start_in_time(engine, settings)
            replies = await asyncio.gather(*map(engine.send, requests))
        finally:
            await engine.stop()
        return info, list(map(read, requests, replies))

    with tempfile.TemporaryDirectory() as folder:
        return uvloop.run(on_an_engine(Path(folder, "engine.log")))


def shown(answer: Answer, record: Record, workload: Workload) -> str:
    lines = ["  answer:", textwrap.indent(one_line(answer.text, _SHOWN_CHARS), "    ")]
    if answer.fault:
        return "\n".join([*(lines if answer.text else []), f"  It failed: {answer.fault}."])
    if answer.is_cut_off:
        lines.append("  It was cut off. Raise max_tokens, or ask for a shorter answer.")
    score = workload.score(answer.text, record)
    if score.answer is None:
        lines.append("  The scorer finds no answer in it. Say in the prompt what form you want.")
    elif score.correct is not None:
        expected = one_line(workload.expected(record) or "", 80)
        lines.append("  Right." if score.correct else f"  Wrong: the gold answer is {expected}.")
    return "\n".join(lines)
