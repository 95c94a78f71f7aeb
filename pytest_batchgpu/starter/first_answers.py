"""Starts an engine, to see a few of its answers and how many records it runs at once."""

import asyncio
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import uvloop

from pytest_batchgpu.analysis.capacity import cap_in
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.engines.timeouts import start_in_time
from pytest_batchgpu.evidence.load import summarise_load
from pytest_batchgpu.machine.child import SpawnOptions
from pytest_batchgpu.machine.nvml import GpuInfo, Nvml
from pytest_batchgpu.machine.own_process import allow_connections
from pytest_batchgpu.rig.defaults import resolve
from pytest_batchgpu.rig.feeder import Feeder, LoadPattern, Observed
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Body, Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stages.cap_probe import tiny_requests
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

_SHOWN_CHARS = 600
_PROBE_S = 20


class FirstLook(NamedTuple):
    answers: list[Answer]
    cap: int | None
    """The most records that the engine runs at once, if it showed a limit."""


def ask(settings: Settings, requests: Sequence[Request], batch_size: int) -> FirstLook:
    """Answer the requests, and look for a cap below ``batch_size``."""
    machine = GpuInfo() if settings.url else Nvml().info
    settings = resolve(settings, machine)

    async def on_an_engine(log: Path) -> FirstLook:
        engine = build_engine(settings, SpawnOptions(log), machine)
        try:
            info = await start_in_time(engine, settings)
            replies = await asyncio.gather(*map(engine.send, requests))
            cap = info.slots or await _probed_cap(engine, settings, requests[0].body, batch_size)
        finally:
            await engine.stop()
        return FirstLook(list(map(read, requests, replies)), cap)

    with tempfile.TemporaryDirectory() as folder:
        return uvloop.run(on_an_engine(Path(folder, "engine.log")))


async def _probed_cap(engine: Engine, settings: Settings, like: Body, size: int) -> int | None:
    """Only an engine's own figures show a cap, so one without any is sent nothing more."""
    if not size or await engine.gauges() is None:
        return None
    allow_connections(size)
    observed = Observed()
    feeder = Feeder(engine, LoadPattern(size), lambda _: None, observed)
    bodies = tiny_requests(size, like=like)
    try:
        async with asyncio.timeout(_PROBE_S):
            await feeder.run(bodies, settings.stall_timeout, settings.sample_interval)
    except TimeoutError:  # So slow an engine is given no more than it has taken on by now.
        load = summarise_load(observed.readings, size)
        return load.peak_running if load and load.peak_running else None
    return cap_in(summarise_load(observed.readings, size), size)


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
