"""Creates the long-lived parts of a session, hands each what it needs, and closes them."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pytest_batchgpu.crash.harness import CrashHarness
from pytest_batchgpu.engines.devices import planned_devices
from pytest_batchgpu.machine.child import Workspace
from pytest_batchgpu.machine.host import Host
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.machine.own_process import sigterm_as_interrupt
from pytest_batchgpu.machine.sampler import GpuSelection, Sampler
from pytest_batchgpu.rig.loop import Loop
from pytest_batchgpu.rig.rig import Rig
from pytest_batchgpu.rig.watchdog import Watchdog
from pytest_batchgpu.settings.schema import Settings


class Services(NamedTuple):
    rig: Rig
    sampler: Sampler
    watchdog: Watchdog
    crash_harness: CrashHarness


@contextmanager
def open_services(
    settings: Settings,
    nvml: Nvml,
    logs: Path,
    *,
    note: Callable[[str], None],
    on_wait: Callable[[], None],
) -> Iterator[Services]:
    """``note`` shows the user a message. ``on_wait`` is called often while an engine is busy."""
    with ExitStack() as stack:
        stack.enter_context(sigterm_as_interrupt())
        folder = tempfile.TemporaryDirectory(prefix="batchgpu-", ignore_cleanup_errors=True)
        temp = Path(stack.enter_context(folder))
        selection = GpuSelection(nvml, planned_devices(settings, nvml.info.gpus).gpus)
        sampler = Sampler(selection, Host(temp), settings.sample_interval)
        stack.callback(sampler.close)
        watchdog = Watchdog(sampler, on_wait)
        loop = stack.enter_context(closing(Loop(watchdog.check)))
        workspace = Workspace(logs, temp)
        rig = stack.enter_context(closing(Rig(nvml, loop, sampler, workspace, note)))
        yield Services(rig, sampler, watchdog, CrashHarness(rig, loop, sampler, workspace))
