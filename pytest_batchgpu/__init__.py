"""A quality-gated, staged load tester for batch LLM inference on GPUs.

These are ``run_batch``, the types that the fixtures hand out, and those that another package needs
to add an engine or a scorer. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_batchgpu.engines.base import Engine as Engine
    from pytest_batchgpu.engines.base import EngineSetup as EngineSetup
    from pytest_batchgpu.engines.protocol import Completion as Completion
    from pytest_batchgpu.engines.protocol import EngineInfo as EngineInfo
    from pytest_batchgpu.engines.server import ServerEngine as ServerEngine
    from pytest_batchgpu.engines.table import EngineKind as EngineKind
    from pytest_batchgpu.errors import BatchGpuError as BatchGpuError
    from pytest_batchgpu.errors import EngineError as EngineError
    from pytest_batchgpu.evidence.samples import Gauges as Gauges
    from pytest_batchgpu.evidence.stage import StageEvidence as StageEvidence
    from pytest_batchgpu.evidence.steps import Transcript as Transcript
    from pytest_batchgpu.evidence.verdict import Verdict as Verdict
    from pytest_batchgpu.machine.nvml import GpuInfo as GpuInfo
    from pytest_batchgpu.machine.sampler import GpuSampler as GpuSampler
    from pytest_batchgpu.night.api import run_batch as run_batch
    from pytest_batchgpu.rig.handle import EngineHandle as EngineHandle
    from pytest_batchgpu.settings.schema import Duration as Duration
    from pytest_batchgpu.settings.schema import Share as Share
    from pytest_batchgpu.workload.record import Record as Record
    from pytest_batchgpu.workload.user_scorers import ScorerKind as ScorerKind
    from pytest_batchgpu.workload.workload import Workload as Workload

_HOMES = {
    "BatchGpuError": "errors",
    "Completion": "engines.protocol",
    "Duration": "settings.schema",
    "Engine": "engines.base",
    "EngineError": "errors",
    "EngineHandle": "rig.handle",
    "EngineInfo": "engines.protocol",
    "EngineKind": "engines.table",
    "EngineSetup": "engines.base",
    "Gauges": "evidence.samples",
    "GpuInfo": "machine.nvml",
    "GpuSampler": "machine.sampler",
    "Record": "workload.record",
    "ScorerKind": "workload.user_scorers",
    "ServerEngine": "engines.server",
    "Share": "settings.schema",
    "StageEvidence": "evidence.stage",
    "Transcript": "evidence.steps",
    "Verdict": "evidence.verdict",
    "Workload": "workload.workload",
    "run_batch": "night.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
