"""The demo, and when it stands in for settings."""

from msgspec import structs

from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.settings.schema import Job, Settings, StageSettings
from pytest_batchgpu.settings.sources import in_ci

DEMO = Settings(
    engine="transformers",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    dataset="practice",
    max_tokens=32,
    context_limit=384,
    stage=(
        StageSettings(records=8, batch_size=4),
        StageSettings(records=16, batch_size=8),
        StageSettings(records=16, batch_size=12, rehearse=True),
        StageSettings(records=32, batch_size=12, reference_batch_size=8),
    ),
    job=Job(schedules=4),
)


def falls_back_to_demo(settings: Settings, machine: GpuInfo) -> bool:
    configured = structs.replace(settings, out=None) != Settings()
    return not (configured or machine.has_driver or in_ci())
