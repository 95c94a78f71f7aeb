"""Everything that could explain a difference between two runs."""

from typing import Any

from msgspec import Struct, structs

from pytest_batchgpu.evidence.probe import Probe
from pytest_batchgpu.text import difference, one_line

_NOT_ALWAYS_KNOWN = ("dtype", "chat_template_hash", "model_defaults")


class Fingerprint(Struct, kw_only=True):
    model: str | None = None
    revision: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    dtype: str | None = None
    """The one that the engine really used."""
    chat_template_hash: str | None = None
    engine_args: dict[str, Any] = {}
    engine_command: str | list[str] | None = None
    feed: str | None = None
    dataset: str | None = None
    dataset_hash: str | None = None
    seed: int = 0
    prompt_hash: str | None = None
    sampling: dict[str, Any] = {}
    model_defaults: dict[str, Any] | None = None
    """The model's own settings for sampling that the requests leave in force, if they are known."""
    scorer: str | None = None
    hardware: str | None = None
    """The engine's GPUs; without one, the CPU; for a remote server, its host."""
    visible_gpus: str | None = None
    """All the visible GPUs, if the engine used only some. Older runs have these as ``hardware``."""
    driver: str | None = None
    git_commit: str | None = None
    batchgpu: str | None = None

    @property
    def is_greedy(self) -> bool:
        return self.sampling.get("temperature") == 0

    def has_the_hardware_of(self, old: "Fingerprint") -> bool:
        return old.hardware == self.hardware or (
            self.visible_gpus is not None and old.hardware == self.visible_gpus
        )

    def changes_since(
        self, old: "Fingerprint", old_probe: Probe | None = None, probe: Probe | None = None
    ) -> list[str]:
        """List what differs. Where both probes have the text behind a hash, that is shown."""
        before = structs.asdict(old) | {"visible_gpus": self.visible_gpus}
        was, now = (each.texts if each else {} for each in (old_probe, probe))
        changes = []
        for name, value in structs.asdict(self).items():
            unknown = name in _NOT_ALWAYS_KNOWN and None in (before[name], value)
            if value == before[name] or unknown:
                continue
            change = f"{name}: {before[name]} -> {value}"
            if name in was.keys() & now and (shown := difference(was[name], now[name])):
                change = f"{name.removesuffix('_hash')}: {shown}"
            changes.append(one_line(change, 400))
        return changes
