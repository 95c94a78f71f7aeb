"""Takes a run's fingerprint."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import structs

from pytest_batchgpu.engines.devices import uses_local_gpus, uses_this_machine
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload, digest

BLANK_CHAT = {"messages": [{"role": "user", "content": "{question}"}]}


def fingerprint(settings: Settings, workload: Workload, machine: GpuInfo) -> Fingerprint:
    """Take the fingerprint from redacted ``settings``. The engine's part comes at its start."""
    file = Path(settings.dataset)
    return structs.replace(
        fingerprint_of_the_setup(settings, workload.prompter, workload.records[0], machine),
        dataset=file.name if file.exists() else settings.dataset,
        dataset_hash=questions_hash(sorted(workload.records, key=lambda record: record.id)),
        scorer=workload.scorer.version,
    )


def fingerprint_of_the_setup(
    settings: Settings, prompter: Prompter, first: Record, machine: GpuInfo
) -> Fingerprint:
    """Take the part that a job has too."""
    return Fingerprint(
        model=settings.model,
        engine=settings.engine,
        engine_args=settings.engine_args | settings.extensions.get(str(settings.engine), {}),
        engine_command=settings.engine_command,
        feed=settings.feed,
        seed=settings.seed,
        prompt_hash=prompt_hash(prompter),
        sampling=_sampling(prompter, first),
        hardware=_hardware(settings, machine),
        driver=machine.driver if uses_local_gpus(settings) else None,
        git_commit=_git_commit(),
        batchgpu=importlib.metadata.version("pytest-batchgpu"),
    )


def prompt_hash(prompter: Prompter) -> str:
    examples = [(example.question, example.answer) for example in prompter.examples]
    return digest([prompter.template.text, prompter.system, prompter.chat, examples])


def _sampling(prompter: Prompter, first: Record) -> dict[str, object]:
    """Return the first request's options. Any text that the record itself brings is hashed."""
    own = (first.body or {}).keys() - {*prompter.sampling, "url", "model"}
    return {
        key: digest([value]) if key in own and isinstance(value, str | list | dict) else value
        for key, value in prompter.options_for(first).items()
    }


def describe_engine(run: Run, engine: EngineHandle) -> None:
    """Add to the run what its engine said of itself at its start, and the GPUs that it took."""
    info = engine.info
    settings = engine.settings
    (gpus, certain) = engine.devices
    run.gpus_inferred = not certain
    if gpus and (used := _describe_gpus([gpu.name for gpu in gpus])) != run.fingerprint.hardware:
        run.fingerprint.visible_gpus = run.fingerprint.hardware
        run.fingerprint.hardware = used
    run.context_limit = settings.context_limit or info.context_limit
    run.cache_tokens = info.cache_tokens
    run.replicas = info.replicas
    run.model_aliases = [*settings.model_aliases, *info.aliases]
    run.is_a_deployment = info.is_a_deployment
    run.fingerprint.model = info.model
    run.fingerprint.revision = info.revision
    run.fingerprint.engine_version = info.version
    run.fingerprint.dtype = info.dtype
    if info.defaults is not None:
        asked = run.fingerprint.sampling
        in_force = {name: v for name, v in info.defaults.items() if asked.get(name) is None}
        run.fingerprint.model_defaults = in_force
    names = [name for replica in info.replicas for name in replica.gpu_names]
    if settings.ray_address and names:
        run.fingerprint.hardware = f"{_describe_gpus(names)} on Ray"


def hashed_texts(run: Run, engine: EngineHandle, prompter: Prompter) -> dict[str, str]:
    """Add the chat template to the fingerprint, and return the texts behind its hashes."""
    examples = [f"{example.question}\n{example.answer}" for example in prompter.examples]
    texts = {"prompt_hash": "\n".join([prompter.system or "", *examples, prompter.template.text])}
    if template := engine.render({**prompter.sampling, **BLANK_CHAT}):
        run.fingerprint.chat_template_hash = digest([template])
        texts["chat_template_hash"] = template
    return texts


def questions_hash(records: Sequence[Record]) -> str:
    return digest((record.id, record.question, record.answer) for record in records)


def _describe_gpus(names: Sequence[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(Counter(names).items()))


def _hardware(settings: Settings, machine: GpuInfo) -> str:
    if settings.ray_address:
        return f"{settings.replicas} replicas on Ray"
    if not uses_this_machine(settings):
        hosts = [urlsplit(url).hostname or "" for url in settings.urls]
        return f"a server at {', '.join(hosts)}" if hosts else f"remote {settings.engine}"
    if machine.gpus and uses_local_gpus(settings):
        return _describe_gpus([gpu.name for gpu in machine.gpus])
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{os.cpu_count()} cores of {name}"


def _git_commit() -> str | None:
    try:
        found = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
