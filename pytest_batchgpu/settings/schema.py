"""The settings as typed data. docs/settings.md describes each one.

A limit of None was not asked for: its check applies a default, or leaves it out.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from pytest_batchgpu.units import parse_count, parse_duration, parse_share, parse_size

Count = Annotated[int, Meta(ge=1, le=10**12, extra={"parse": parse_count})]
NonNegative = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Duration = Annotated[float, Meta(gt=0, le=1e9, extra={"parse": parse_duration})]
Seconds = Annotated[float, Meta(ge=0, le=1e9, extra={"parse": parse_duration})]
Bytes = Annotated[int, Meta(ge=0, extra={"parse": parse_size})]
Share = Annotated[float, Meta(ge=0, le=1, extra={"parse": parse_share})]
Risk = Annotated[float, Meta(gt=0, le=0.5, extra={"parse": parse_share})]
Increase = Annotated[float, Meta(ge=0, le=1e6, extra={"parse": parse_share})]

Feed = Literal["continuous", "waves"]
Command = str | list[str]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of the settings file."""


class StageSettings(Section, frozen=True, kw_only=True):
    records: Count
    batch_size: Count
    rehearse: bool = False
    reference_batch_size: Count | None = None
    soak: Duration | None = None
    arrival_rate: Positive | None = None


DEFAULT_STAGES = (
    StageSettings(records=50, batch_size=10),
    StageSettings(records=500, batch_size=50),
    StageSettings(records=500, batch_size=256, rehearse=True),
    StageSettings(records=1319, batch_size=256, reference_batch_size=50),
)


class Data(Section, frozen=True):
    id_field: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    config: str | None = None
    split: str | None = None


class Prompt(Section, frozen=True):
    template: str | None = None
    system: str | None = None
    examples: str | None = None
    shots: NonNegative | None = None
    chat: bool = True


class Scoring(Section, frozen=True):
    pattern: str | None = None
    schema: str | None = None
    send_schema: bool = True
    field: str | None = None


class Limits(Section, frozen=True):
    """The ``[gates]`` table."""

    max_error_rate: Share = 0.0
    min_batch_held: Share | None = None
    min_accuracy: Share | None = None
    min_field_accuracy: Share | dict[str, Share] | None = None
    min_class_accuracy: Share | dict[str, Share] | None = None
    max_accuracy_drop: Share | None = None
    max_bad_records: Share | None = None
    false_alarm_rate: Risk = 0.01
    min_identical: Share | None = None
    max_margin: Positive | None = None
    min_agreement: Share | None = None
    max_truncated: Share = 0.1
    max_unreadable: Share = 0.1
    max_same_answer: Share = 0.5
    max_length_change: Increase = 0.25

    max_p50: Duration | None = None
    max_p95: Duration | None = None
    max_p99: Duration | None = None
    max_long_p99: Duration | None = None
    max_tail_ratio: Positive | None = None
    max_ttft_p95: Duration | None = None
    min_correct_per_s: Positive | None = None
    throughput_batch_size: Count | None = None
    max_drain: Duration | None = None
    max_drift: Share | None = None

    max_vram: Bytes | None = None
    max_ram: Bytes | None = None
    max_temp_storage: Bytes | None = None
    min_cache_tokens: Count | None = None
    max_kv_cache: Share | None = None
    max_preemptions: NonNegative | None = None
    max_throttled: Share | None = None
    min_computing: Share | None = None
    max_memory_growth: Bytes | None = None

    max_replica_slowdown: Positive | None = None
    min_reuse_speedup: Positive | None = None

    max_divergence: Positive | None = None
    max_spoiled: Share | None = None
    max_throughput_drop: Share | None = None
    max_latency_rise: Increase | None = None
    max_memory_rise: Increase | None = None
    max_cache_drop: Share | None = None
    max_cold_start_rise: Increase | None = None


class Job(Section, frozen=True):
    command: Command | None = None
    directory: str | None = None
    records: Annotated[int, Meta(ge=2, extra={"parse": parse_count})] | None = None
    id_field: str | None = None
    answer_field: str | None = None
    reader: str | None = None
    trace: bool = True
    hang: Duration = 2.0
    max_redone: NonNegative | None = None
    torn_line: bool = False
    grace: Duration = 30.0
    schedules: NonNegative | None = None
    time_budget: Duration = 60.0
    schedule: str | None = None


class Fidelity(Section, frozen=True):
    time_share: Increase = 0.1


class LongInputs(Section, frozen=True):
    time_budget: Duration = 60.0


class Study(Section, frozen=True):
    records: Count | None = None
    chunk_size: Count = 50
    batch_size: Count = 256
    cold_compile_cache: bool = False
    container_start: Seconds = 0.0


class Window(Section, frozen=True):
    start: str | None = None
    end: str | None = None
    timezone: str | None = None
    date: str | None = None
    duration: Duration | None = None
    preparation: Seconds = 0.0
    model_load: Seconds | None = None
    handback: Seconds = 0.0
    input_cutoff: str | None = None

    records: Count | None = None
    input: str | None = None
    max_remainder: NonNegative | str = 0
    replicas: Count | None = None
    soak_budget: Seconds = 600.0

    interruptions_per_hour: Amount = 0.0
    restart_wait: Seconds = 0.0
    auto_restart: bool | None = None
    extension_owner: str | None = None
    staffed_hours: str | None = None

    price_per_hour: Amount | None = None
    spot_price_per_hour: Amount | None = None


class Candidate(Section, frozen=True):
    """Another way to run the same requests, for ``batchgpu tune``."""

    name: Annotated[str, Meta(min_length=1, max_length=60)]
    batch_size: Count | None = None
    model: str | None = None
    model_aliases: tuple[str, ...] = ()
    engine: str | None = None
    url: str | list[str] | None = None
    api_key_env: str | None = None
    server_is_local: bool | None = None
    engine_command: Command | None = None
    engine_python: str | None = None
    engine_args: dict[str, Any] = {}
    extensions: dict[str, dict[str, Any]] = {}
    context_limit: Count | None = None
    replicas: Count | None = None
    gpus_per_replica: NonNegative | None = None
    ray_address: str | None = None


class Tune(Section, frozen=True):
    max_batch_size: Count | None = None
    max_divergence: Amount = 0.0
    max_changed: Share = 0.0


class Settings(Section, frozen=True):
    model: str | None = None
    model_aliases: tuple[str, ...] = ()
    engine: str | None = None
    url: str | Annotated[list[str], Meta(min_length=1)] | None = None
    api_key_env: str | None = None
    server_is_local: bool | None = None
    engine_command: Command | None = None
    engine_python: str | None = None
    engine_args: dict[str, Any] = {}
    context_limit: Count | None = None
    replicas: Annotated[int, Meta(ge=1, le=4096)] = 1
    gpus_per_replica: NonNegative = 1
    ray_address: str | None = None

    dataset: str = "gsm8k"
    data: Data = Data()
    prompt: Prompt = Prompt()
    scorer: str | None = None
    scoring: Scoring = Scoring()
    max_tokens: Count | None = None
    sampling: dict[str, Any] = {}
    seed: NonNegative = 0
    output_prefix: str = ""

    stage: Annotated[tuple[StageSettings, ...], Meta(min_length=1)] = DEFAULT_STAGES
    feed: Feed = "continuous"
    limits: Limits = field(default=Limits(), name="gates")
    gate_files: tuple[str, ...] = ()
    extensions: dict[str, dict[str, Any]] = {}
    fidelity: Fidelity = Fidelity()
    long_inputs: LongInputs = LongInputs()
    job: Job = Job()
    reuse: bool = False
    study: Study = Study()
    window: Window | None = None
    baseline: str | None = None
    allow_partial: bool = False
    candidate: tuple[Candidate, ...] = ()
    tune: Tune = Tune()

    start_timeout: Duration = 1800.0
    stall_timeout: Duration = 300.0
    request_timeout: Duration = 3600.0
    release_timeout: Duration = 30.0
    time_budget: Duration | None = None
    sample_interval: Duration = 0.1
    out: str | None = None

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    @property
    def replica_count(self) -> int:
        return len(self.urls) or self.replicas

    def without_sending_the_schema(self) -> "Settings":
        return structs.replace(self, scoring=structs.replace(self.scoring, send_schema=False))
