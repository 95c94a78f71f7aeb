"""Starts and stops a session's engines, so that the warm one never shares a GPU with another."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from pytest_batchgpu.engines.devices import Devices, planned_devices, uses_local_gpus
from pytest_batchgpu.engines.replicas import build_engine
from pytest_batchgpu.errors import BatchGpuError, EngineError
from pytest_batchgpu.machine.child import Workspace
from pytest_batchgpu.machine.gpus import SLACK_BYTES, GpuClaim, memory_in_use
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.rig.defaults import resolve
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.rig.loop import Loop
from pytest_batchgpu.settings.schema import Settings


class Rig:
    """Owns every engine of a session.

    The warm engine is kept between tests for as long as it lives and its settings are the same. A
    fresh engine that needs the GPU stops the warm one first.
    """

    def __init__(
        self,
        nvml: Nvml,
        loop: Loop,
        sampler: Sampler,
        workspace: Workspace,
        note: Callable[[str], None],
    ) -> None:
        self._nvml = nvml
        self._loop = loop
        self._sampler = sampler
        self._workspace = workspace
        self._note = note
        self._leaks: list[str] = []
        self._running: list[EngineHandle] = []
        self._warm: EngineHandle | None = None
        self._failed_start: tuple[Settings, BatchGpuError] | None = None
        self._claim: GpuClaim | None = None

    def warm(self, settings: Settings) -> EngineHandle:
        """Return the shared engine with an empty cache, restarted if it died or settings differ."""
        settings = resolve(settings, self._nvml.info)
        if self._warm and not (self._warm.settings == settings and _resets(self._warm)):
            self.stop_warm()
        if self._warm is None:
            if self._failed_start and self._failed_start[0] == settings:
                raise self._failed_start[1]  # Each further test would wait minutes for the same.
            self._refuse_sharing()
            try:
                self._warm = self._start(settings, {})
                self._warm.reset_cache()  # A running server may already have cached our prompts.
            except BatchGpuError as error:
                self._failed_start = settings, error
                raise
        return self._warm

    def fresh(self, settings: Settings, env: Mapping[str, str] | None = None) -> EngineHandle:
        settings = resolve(settings, self._nvml.info)
        if settings.url is None:
            self.stop_warm()
        return self._start(settings, env or {})

    def stop_warm(self) -> None:
        """Stop the warm engine until it is next asked for."""
        if warm := self._warm:
            self._warm = None
            seen = len(self._leaks)
            warm.stop()
            while len(self._leaks) > seen:  # The test that is running now did not cause it.
                self._note(f"The warm engine leaked. {self._leaks.pop()}")

    def take_leaks(self) -> list[str]:
        """Return the GPU memory leaks that were found since the last call, as engines stopped."""
        leaks = self._leaks
        self._leaks = []
        return leaks

    def close(self) -> None:
        self.stop_warm()
        for handle in list(self._running):
            handle.stop()

    def _refuse_sharing(self) -> None:
        if self._claim:
            raise EngineError(
                "warm_engine cannot start while a fresh engine holds the GPU."
                " Stop that one first, or use the two in separate tests."
            )

    def _start(self, settings: Settings, env: Mapping[str, str]) -> EngineHandle:
        machine = self._nvml.info
        wants_gpu = settings.url is None and uses_local_gpus(settings)
        if wants_gpu and machine.problem:
            raise EngineError(
                f"The NVIDIA driver is installed but does not work. {machine.problem}."
            )
        if wants_gpu and machine.gpus:
            env = {"BATCHGPU_EXPECT_GPU": "1", **env}
        engine = build_engine(settings, self._workspace.spawn_options("engine", env), machine)
        handle = EngineHandle(settings, engine, self._loop, self._sampler, self._stopped)
        self._running.append(handle)
        self._sampler.engines.append(handle)
        try:
            with self._on_its_gpus(handle), self._sampler.phase("loading"):
                handle.start()
            on_cpu = handle.info.device == "cpu" and settings.gpus_per_replica > 0
            if on_cpu and wants_gpu and machine.gpus:
                raise EngineError(
                    "The engine runs on the CPU, though this machine has a GPU. Install its CUDA"
                    ' build, or set engine_args.device = "cpu" if that is meant.'
                )
        except BaseException:
            handle.stop()
            raise
        for note in handle.info.notes:
            self._note(note)
        return handle

    @contextlib.contextmanager
    def _on_its_gpus(self, handle: EngineHandle) -> Iterator[None]:
        """Lock and sample the GPUs of an engine that starts in the block."""
        settings = handle.settings
        selection = self._sampler.selection
        gpus, certain = planned_devices(settings, self._nvml.info.gpus)
        if settings.url or not gpus:
            if not certain:  # A running server is on some of the GPUs that have memory in use.
                used = memory_in_use(self._nvml)
                gpus = [gpu for gpu in used if used[gpu] > SLACK_BYTES] or gpus
            selection.gpus = self._claim.gpus if self._claim else gpus
            yield
        else:
            claim = self._claim or GpuClaim(self._nvml, settings, self._note, self._loop.heartbeat)
            self._claim = claim
            guessed = [gpu for gpu in gpus if gpu not in claim.gpus]
            claim.take(gpus)
            selection.gpus = claim.gpus
            selection.holds_a_model = claim.holds_a_model
            yield
            if not certain:
                claim.follow_the_memory(guessed)
                selection.gpus = gpus = claim.gpus
        handle.devices = Devices(gpus, certain)

    def _stopped(self, handle: EngineHandle) -> None:
        self._running.remove(handle)
        self._sampler.engines.remove(handle)
        if self._claim and all(other.settings.url for other in self._running):
            claim = self._claim
            self._claim = None
            if leak := claim.release():
                self._leaks.append(leak)
            self._sampler.selection.holds_a_model = lambda _: None


def _resets(engine: EngineHandle) -> bool:
    """Reset its cache, and return whether it answered. A worker just killed still looks alive."""
    with contextlib.suppress(EngineError):
        if engine.alive:
            engine.reset_cache()
            return True
    return False
