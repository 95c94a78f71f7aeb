"""What happened to each record, and to each pass of records through the engine."""

import math

from msgspec import Struct, field, structs

from pytest_batchgpu.evidence.load import EngineLoad
from pytest_batchgpu.evidence.margins import Draws, Scored
from pytest_batchgpu.evidence.samples import Usage
from pytest_batchgpu.plan.steps import STEPS, StepKind


class Marks(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What an answer shows by itself, small enough to keep without its text."""

    prompt: int
    text: int
    """These two are hashes."""
    flaw: str | None = None
    """Such as "a loop"."""
    is_a_refusal: bool = False
    is_prose: bool = False
    """Its text is one that different prompts have no reason to share."""
    has_copies: bool | None = None
    """Whether its several samples are all the same. None unless they should differ."""


class Outcome(Struct, kw_only=True, gc=False):
    """A line of records.jsonl, without its text: a long run's answers need not fit in memory."""

    stage: int
    step: str
    id: str
    correct: bool | None
    """None without a gold answer. A failed request is wrong."""
    error: str | None = None
    latency_s: float | None = None
    """None for a failed request, which counts as infinitely slow."""
    answer: str | None = None
    expected: str | None = None
    started_s: float = 0.0
    ended_s: float = 0.0
    ttft_s: float | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    prompt_chars: int = 0
    output_chars: int = 0
    text_hash: int = 0
    ending: str = ""
    padded: bool = False
    replica: int | None = None
    lap: int | None = None
    """How many times its step had sent the record before."""
    model: str | None = None
    """The model that the reply named."""
    asked_model: str | None = None
    """The model that the request named, in a run whose requests choose their own."""
    numbers: bool = False
    """Its text stands for numbers, such as an embedding."""
    thinking: bool = False
    """It was cut off before its thought ended, so it has no answer."""
    fields: dict[str, bool] | None = None
    """For a gold answer that is a JSON object: which of its fields the answer has right."""
    marks: Marks | None = None
    """What its text shows by itself. A failed request and an answer of numbers have none."""

    @property
    def key(self) -> tuple[int, str, str]:
        """What identifies it within its run."""
        return self.stage, self.step, self.id

    @property
    def record_id(self) -> str:
        """The dataset's id for the record, which in a soak's later laps is not ``id``."""
        return self.id.removesuffix(f"#{self.lap}") if self.lap else self.id

    @property
    def good(self) -> bool:
        """Correct; or, without a gold answer, valid in its format."""
        if self.correct is None:
            return self.error is None and self.answer is not None
        return self.correct

    @property
    def output_length(self) -> int:
        """Its tokens, which include reasoning that the text leaves out, or else its characters."""
        return self.output_tokens or self.output_chars

    @property
    def wait_s(self) -> float:
        """The latency, which is infinite for a failed request."""
        return math.inf if self.latency_s is None else self.latency_s


class Transcript(Outcome, kw_only=True, gc=False):
    """A whole line of records.jsonl."""

    text: str
    prompt: str | None = None
    """The text of every message, with blank lines between. Older runs did not save it."""


class Step(Struct, kw_only=True):
    """One pass of records at one batch size. Its outcomes are saved apart, in records.jsonl."""

    name: str
    batch_size: int
    ids: list[str]
    """The records that were to be answered."""
    started_s: float = 0.0
    elapsed_s: float = 0.0
    finished: bool = False
    arrival_rate: float | None = None
    cache_reset: bool = False
    peak_in_flight: int = 0
    load: EngineLoad | None = None
    probe_load: EngineLoad | None = None
    """The load under a batch of tiny prompts, which is sent if the engine queued unexplained."""
    usage: Usage = field(default_factory=Usage)
    harness_lag_s: float = 0.0
    """The 99th percentile of how late the harness's event loop ran."""
    harness_cpu: float = 0.0
    """Cores that the harness used."""
    log_tail: str = ""
    """The end of the engine's log, kept when a request failed."""
    scores: list[Scored] = []
    """The margins of a sample of its answers."""
    unchanged: int = 0
    """How many more in that sample were the same as their controls, and so were not scored."""
    unscored: int = 0
    """How many the engine was asked to score, and did not."""
    too_long: int = 0
    """How many had prompts that were not safe to score."""
    draws: Draws = field(default_factory=Draws)
    outcomes: list[Outcome] = []

    def __post_init__(self) -> None:
        if self.name not in STEPS:
            raise ValueError(f"this version has no {self.name} step")
        if self.batch_size < 1 or (self.finished and not (self.ids and self.elapsed_s > 0)):
            raise ValueError("a step's figures do not fit together")

    @property
    def kind(self) -> StepKind:
        return STEPS[self.name]

    @property
    def label(self) -> str:
        return f"{self.name} step ({len(self.ids):,} records at batch {self.batch_size})"

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is not None]

    @property
    def good(self) -> int:
        return sum(outcome.good for outcome in self.outcomes)

    @property
    def correct(self) -> int:
        return len({outcome.id for outcome in self.outcomes if outcome.correct})

    @property
    def scored(self) -> int:
        """How many of its requests had a gold answer. One without a result counts as scored."""
        return len(self.ids) - sum(outcome.correct is None for outcome in self.outcomes)

    @property
    def records(self) -> int:
        """How many different records it sent."""
        again = {outcome.id: outcome.record_id for outcome in self.outcomes if outcome.lap}
        return len({again.get(id_, id_) for id_ in self.ids})

    @property
    def latest(self) -> list[Outcome]:
        """Each record's last outcome. A statistical test must not count a record twice."""
        in_order = sorted(self.outcomes, key=lambda outcome: outcome.lap or 0)
        return list({outcome.record_id: outcome for outcome in in_order}.values())

    @property
    def unpadded(self) -> "Step":
        """The step without its padded prompts, whose answers cannot be held to the usual limits."""
        padded = {outcome.id for outcome in self.outcomes if outcome.padded}
        if not padded:
            return self
        ids = [id_ for id_ in self.ids if id_ not in padded]
        outcomes = [outcome for outcome in self.outcomes if not outcome.padded]
        return structs.replace(self, ids=ids, outcomes=outcomes)

    @property
    def answered(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is None]
