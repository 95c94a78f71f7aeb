"""Names what differs between a job and its rehearsal."""

from msgspec import structs

from pytest_batchgpu.engines.base import Engine
from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.night.sources import Built
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.stages.fingerprint import BLANK_CHAT, fingerprint_of_the_setup
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import digest

_OF_EACH_REQUEST = ("max_tokens", "sampling")


async def differences(
    spec: JobSpec, rehearsal: Rehearsal, engine: Engine, info: EngineInfo, requests: int
) -> list[str]:
    run = rehearsal.run
    source = spec.batch.source
    old = run.fingerprint
    settings = Redactor(spec.settings).settings(spec.settings)
    built = source if isinstance(source, Built) else None
    prompter = built.prompter if built else Prompter(fills_in_requests=False)
    first = (built and built.first) or Record("", "", None)
    new = fingerprint_of_the_setup(settings, prompter, first, Nvml().info)
    template = await engine.render({**prompter.sampling, **BLANK_CHAT})
    kept = ["dataset", "dataset_hash", "scorer", "seed"]  # A job has none of these.
    if first.body is not None:  # It has no template, and options of its own.
        kept.append("prompt_hash")
        same = all(getattr(settings, n) == getattr(run.settings, n) for n in _OF_EACH_REQUEST)
        if same and run.real_input is not None:
            kept.append("sampling")
    if new.hardware == old.visible_gpus or settings.ray_address:
        kept.append("hardware")
    new = structs.replace(
        new,
        model=info.model,
        revision=info.revision,
        engine_version=info.version,
        dtype=info.dtype,
        feed="continuous",
        chat_template_hash=digest([template]) if template else None,
        **{name: getattr(old, name) for name in kept},
    )
    new.sampling = _without_a_model(new.sampling)
    old = structs.replace(old, sampling=_without_a_model(old.sampling))
    window = run.settings.window
    real = run.real_input
    others = {
        "url": (run.settings.url, settings.url),
        "replicas": (run.settings.replica_count, settings.replica_count),
        "batch size": (rehearsal.batch_size, spec.batch_size),
    }
    forecast_for = window and (window.records or (real and real.records))
    if forecast_for and requests > forecast_for:
        others["records"] = forecast_for, requests
    if real and max(spec.lengths) > real.longest:
        others["longest prompt, in characters"] = real.longest, max(spec.lengths)
    changed = [f"{name}: {was} -> {now}" for name, (was, now) in others.items() if was != now]
    return [*new.changes_since(old), *changed]


def _without_a_model(options: dict[str, object]) -> dict[str, object]:
    """A line of a Batch file names its model, and that is compared by itself."""
    return {name: value for name, value in options.items() if name != "model"}
