"""All the evidence of a run."""

from datetime import datetime

from msgspec import Struct

from pytest_batchgpu.evidence.baseline import Baseline
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.evidence.lengths import Lengths
from pytest_batchgpu.evidence.probe import Probe
from pytest_batchgpu.evidence.prompts import CutPrompt, Padding
from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.trials import Resume, Timing
from pytest_batchgpu.evidence.tuning import Tuning
from pytest_batchgpu.plan.stages import Plan
from pytest_batchgpu.settings.schema import Settings

FORMAT = 1
EVIDENCE_VERSION = 6
"""Raised when runs begin to save evidence that older ones lack. upgrade.py has the rules."""


class Stage(Struct, kw_only=True):
    number: int
    steps: list[Step] = []
    failure: str | None = None
    """What cut the stage short."""
    padding: Padding | None = None
    scoring_s: float = 0.0
    """How long the engine took to score its answers' tokens."""
    resume: Resume | None = None
    timing: Timing | None = None
    loads_s: dict[str, list[float]] = {}
    """How long each engine start of the study took, by its step's name."""


class Run(Struct, kw_only=True):
    format: int
    name: str
    began: datetime
    settings: Settings
    plan: Plan
    through: int
    """The last stage that was asked for."""
    has_gold: bool
    questions: dict[int, str]
    """For each stage's number of records, a hash of them."""
    fingerprint: Fingerprint
    evidence_version: int = 0
    predates: list[str] = []
    """The gates that did not exist when it was saved, and so do not judge it."""
    demo: bool = False
    arguments: list[str] = []
    """The command line that made the run, for printing a command that repeats a failure."""
    start_s: float | None = None
    """How long the engine took to start. None for a server that was already running."""
    context_limit: int | None = None
    cache_tokens: int | None = None
    """How many tokens the engine's KV cache holds, over all its replicas."""
    gpus_inferred: bool = False
    """The engine's GPUs were told from other visible ones only by the memory in use on them."""
    replicas: list[Replica] = []
    model_aliases: list[str] = []
    """The model's other names, from the settings and the engine."""
    is_a_deployment: bool = False
    """The model's name is one that the server's owner chose, as on Azure."""
    cut_prompt: CutPrompt | None = None
    scores_tokens: bool = False
    probe: Probe | None = None
    baseline: Baseline | None = None
    baseline_probe: Probe | None = None
    baseline_texts: dict[str, str] = {}
    """By id, a sample of the answers in the baseline's run folder, if it has one."""
    probe_margins: dict[str, list[float]] = {}
    """Of the tokens of each answer in ``baseline_probe``, as this run's engine scored them."""
    template: str | None = None
    """The prompt's, which may have been chosen from the dataset. Older runs did not save it."""
    real_input: Lengths | None = None
    reading_s: float = 0.0
    """How long it took to read one record of the real input, and to build its request."""
    tuning: Tuning | None = None
    stages: list[Stage] = []
    notes: list[str] = []
    outside_tests: dict[str, int] = {}
    """How many statistical tests each gate that is not built in makes over the run."""
    failure: str | None = "The run did not finish."
    """What failed the run outside any gate. Only its orderly end clears this."""

    def __post_init__(self) -> None:
        numbers = [stage.number for stage in self.stages]
        planned = all(
            stage.number == number and stage.steps and stage.records in self.questions
            for number, stage in enumerate(self.plan, 1)
        )
        in_order = numbers == sorted(set(numbers) & set(range(1, self.through + 1)))
        if not (planned and in_order and 1 <= self.through <= len(self.plan)):
            raise ValueError("its plan and its stages do not fit together")
