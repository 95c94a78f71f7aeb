"""Runs coroutines side by side. Unlike in a TaskGroup, an error comes out unwrapped."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def all_to_end(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run all the jobs. The first error cancels the rest and is raised as it is."""
    await _run(jobs, asyncio.FIRST_EXCEPTION)


async def first_to_end(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run the jobs until one returns or raises, and cancel the rest."""
    await _run(jobs, asyncio.FIRST_COMPLETED)


async def _run(jobs: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
