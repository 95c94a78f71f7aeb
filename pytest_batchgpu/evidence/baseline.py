"""A baseline: the figures of a run that a later comparison needs, small enough to commit."""

from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType, field

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.settings.schema import Limits

Shape = tuple[int, int, str]
"""A stage's records, batch size, and the hash of its questions."""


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
    peak_kv_cache: float | None = None
    preemptions: int | None = None
    """These two are the engine's own figures."""
    good_by_first_rules: str | UnsetType | None = UNSET
    """The same as ``good``, by version 1 of the scorer. Only version 0.2.0 saved it."""

    def __post_init__(self) -> None:
        whole = len(self.good) == len(self.good_by_first_rules or self.good) == self.records > 0
        whole = whole and self.elapsed_s > 0
        if not whole or not {"p95", "p99"} <= self.latency_s.keys() & self.least_latency_s.keys():
            raise ValueError("a stage's figures do not fit together")

    @property
    def shape(self) -> Shape:
        return self.records, self.batch_size, self.questions

    @property
    def accuracy(self) -> float:
        return self.good.count("1") / self.records

    @property
    def records_per_s(self) -> float:
        return self.answered / self.elapsed_s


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
    limits: Limits = field(name="gates")
    through: int
    start_s: float | None
    stages: list[BaselineStage]
    trend: list[TrendPoint]
    """The trend of this run's own baseline, followed by this run."""
    cache_tokens: int | None = None
    has_gold: bool | None = None
    probe: str | None = None
    """The hash of the probe that belongs beside it."""
    unusable: str | None = None
    """Why this run cannot be compared."""

    def counterpart(self, stage: BaselineStage) -> BaselineStage | None:
        """Our stage with the same questions as another run's, at the nearest batch size."""

        def distance(ours: BaselineStage) -> tuple[int, int]:
            return abs(ours.batch_size - stage.batch_size), abs(ours.stage - stage.stage)

        same = [
            ours
            for ours in self.stages
            if (ours.records, ours.questions) == (stage.records, stage.questions)
        ]
        return min(same, key=distance, default=None)


def refuse_unless_comparable(old: Baseline, shapes: Sequence[Shape], name: str) -> None:
    refusal = f"Cannot compare {name} with {old.name}"
    if old.unusable:
        raise InputError(f"{refusal}: {old.name} {old.unusable}. Use a whole run instead.")
    theirs = [stage.shape for stage in old.stages]
    if not {shape[:2] for shape in shapes} & {shape[:2] for shape in theirs}:
        sizes = ", ".join(f"{records} records at batch {size}" for records, size, _ in theirs)
        raise InputError(
            f"{refusal}: they have no stage in common."
            f" {old.name} has {sizes or 'no finished stage'}."
            " Run the same plan."
        )
    if not any(stage.answered for stage in old.stages):
        raise InputError(f"{refusal}: it answered no request. Use a run that worked instead.")
    if not set(shapes) & set(theirs):
        raise InputError(
            f"{refusal}: they answered other questions. Use the same seed ({old.fingerprint.seed}),"
            f" and {old.fingerprint.dataset} with the rows that it had then. Or record a new"
            " baseline, by pytest with an empty --gpu-baseline=."
        )


def refuse_if_it_stopped_early(old: Baseline, through: int) -> None:
    """Refuse a baseline that failed before ``through``. Later stages would go uncompared."""
    if len(old.stages) < min(old.through, through):
        raise InputError(
            f"{old.name} failed at stage {len(old.stages)}, so the later stages would have no"
            " baseline. Record one that goes as far, by pytest with an empty --gpu-baseline=."
        )
