"""As much of a run as a later comparison needs. It is small enough to commit."""

from msgspec import Struct

from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.settings.schema import Gates


class BaselineStage(Struct, kw_only=True):
    stage: int
    records: int
    batch_size: int
    questions: str
    """A hash of the ids, questions and gold answers, in order."""
    good: str
    """A 1 or a 0 for each record, in that order."""
    answered: int
    elapsed_s: float
    latency_s: dict[str, float | None]
    """p95 and p99. None is infinite."""
    least_latency_s: dict[str, float | None]
    """The lower confidence bounds of those."""
    peak_vram_bytes: int | None
    peak_ram_bytes: int | None

    def __post_init__(self) -> None:
        whole = len(self.good) == self.records > 0 and self.elapsed_s > 0
        if not whole or not {"p95", "p99"} <= self.latency_s.keys() & self.least_latency_s.keys():
            raise ValueError("a stage's figures do not fit together")


class TrendPoint(Struct, kw_only=True):
    """A run's last stage."""

    date: str
    accuracy: float
    records_per_s: float
    p99_s: float | None


class Baseline(Struct, kw_only=True):
    format: int
    name: str
    fingerprint: Fingerprint
    gates: Gates
    through: int
    start_s: float | None
    stages: list[BaselineStage]
    trend: list[TrendPoint]
    """This run, after its own baseline's trend. So a committed baseline remembers its past."""
    unusable: str | None = None
    """Why this run cannot be compared."""
