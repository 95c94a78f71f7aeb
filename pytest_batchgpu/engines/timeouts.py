"""Time limits on the calls to an engine that are not requests."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from pytest_batchgpu import units
from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.protocol import EngineInfo, TokenScore
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.settings.schema import Settings


async def start_in_time(engine: Engine, settings: Settings) -> EngineInfo:
    async with _within(settings.start_timeout, "start_timeout", engine, "start"):
        return await engine.start()


async def reset_in_time(engine: Engine, settings: Settings) -> bool:
    async with _within(settings.stall_timeout, "stall_timeout", engine, "reset its cache"):
        return await engine.reset_cache()


async def score_in_time(
    engine: Engine, settings: Settings, answers: Sequence[Tokens]
) -> list[list[TokenScore] | None]:
    async with _within(settings.stall_timeout, "stall_timeout", engine, "score its answers"):
        return await asyncio.gather(*map(engine.score, answers))


@asynccontextmanager
async def _within(limit_s: float, setting: str, engine: Engine, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limit_s):
            yield
    except TimeoutError:
        raise EngineError(
            f"The engine did not {what} within {units.duration(limit_s)}. If it is only slow,"
            f" raise {setting}.{engine.log_tail()}"
        ) from None
