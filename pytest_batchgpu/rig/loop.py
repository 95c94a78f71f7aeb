"""An event loop on its own thread, so that scoring and disk writes never delay a timestamp."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")
HEARTBEAT_S = 0.1


class Loop:
    def __init__(self, heartbeat: Callable[[], None]) -> None:
        """``heartbeat`` is called while a caller waits, and can end the wait by raising."""
        self.heartbeat = heartbeat
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, job: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def call(self, job: Coroutine[Any, Any, T]) -> T:
        """Wait for the job. If the wait is interrupted, the job is cancelled."""
        future = self.submit(job)
        try:
            while not concurrent.futures.wait([future], HEARTBEAT_S).done:
                self.heartbeat()
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self.submit(_wind_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _wind_down() -> None:
    """Give cancelled jobs the time to end their processes."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=15)
