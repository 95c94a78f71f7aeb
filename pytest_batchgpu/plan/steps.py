"""The table of steps. A step is one pass of records through the engine, at one batch size.

Every gate that has figures for a step judges it, unless the step's row opts out and says why.
To add a step, write its function in stages/steps/ and add a row here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_batchgpu.plan import conditions
from pytest_batchgpu.plan.conditions import Condition
from pytest_batchgpu.plan.stages import PlannedStage
from pytest_batchgpu.settings.schema import StageSettings


class Span(NamedTuple):
    """Records ``first`` up to ``last`` of the run's one shuffle, at one batch size."""

    first: int
    last: int
    batch_size: int


@dataclass(frozen=True, eq=False)
class StepKind:
    name: str
    runner: str
    """The ``module.function`` in stages/steps/ that chooses the step's records and sends them."""
    when: Condition = conditions.ALWAYS
    span: Callable[[StageSettings, Sequence[PlannedStage]], Span | None] | None = None
    """Only the ramp's steps have this. It plans the step from its stage and the earlier stages.

    A ramp step is paired with the same records at a smaller batch size. Any other step changes
    something else, and is paired with the same records in the ramp, at any batch size.
    """
    opts_out: Mapping[str, str] = field(default_factory=dict)
    """The gates that do not judge it, each with the reason."""
    sustained: bool = False
    """It keeps the engine as full as the job would, so floors on throughput apply to it."""
    judged_exactly: bool = True
    """With enough records, its measured shares have to meet their limits exactly to pass.

    Otherwise it fails only when a share's whole confidence interval is past the limit.
    """
    hard_records: bool = False
    """Its records are chosen for being hard, so limits allow for how the main step did on them."""
    repeats_records: bool = False
    """It runs for a time, so a record can come round again. It is also judged in stretches."""
    long_prompts: bool = False
    """It has padded prompts, so it has a latency limit of its own."""
    fresh_engines: bool = False
    """It starts engines of its own, so it runs after everything that needs the warm one."""
    is_gathered: bool = False
    """It is not planned. It runs in rounds while a gate is undecided, and is paired as the ramp."""

    @property
    def in_ramp(self) -> bool:
        return self.span is not None


def _reference(stage: StageSettings, earlier: Sequence[PlannedStage]) -> Span | None:
    """The stage's new records at a smaller batch size, so that all of them can be paired."""
    seen = max((each.records for each in earlier), default=0)
    if stage.reference_batch_size and stage.records > seen:
        return Span(seen, stage.records, min(stage.reference_batch_size, stage.records - seen))
    return None


def _bridge(stage: StageSettings, earlier: Sequence[PlannedStage]) -> Span | None:
    """When a stage changes both the records and the batch size, a step that changes only one."""
    last = earlier[-1] if earlier else None
    if last is None or last.records == stage.records or last.batch_size == stage.batch_size:
        return None
    if last.records >= stage.batch_size:
        return Span(0, last.records, stage.batch_size)
    return Span(0, stage.records, last.batch_size)


def _main(stage: StageSettings, _earlier: Sequence[PlannedStage]) -> Span:
    return Span(0, stage.records, stage.batch_size)


def _checked_by(owner: str, *gates: str) -> dict[str, str]:
    return dict.fromkeys(gates, f"The {owner} gate makes the same test of it.")


def _study_mode(name: str) -> StepKind:
    opts_out = {
        **_checked_by("reuse", "errors", "records", "accuracy_drop"),
        "batch_size": "The study measures the batch size that it gets, and promises none.",
        "resources": "It spans engine starts, between which there is nothing to read.",
    }
    when = conditions.STUDIES_REUSE
    return StepKind(
        name, f"study.{name}", when, opts_out=opts_out, judged_exactly=False, fresh_engines=True
    )


def _gathered(name: str) -> StepKind:
    opts_out = dict.fromkeys(
        ("batch_size", "latency", "resources", "replicas"), "It runs in short, untimed rounds."
    )
    return StepKind(
        name, "", conditions.NEVER, opts_out=opts_out, judged_exactly=False, is_gathered=True
    )


REFERENCE = StepKind("reference", "dataset.ramp", span=_reference, judged_exactly=False)
BRIDGE = StepKind("bridge", "dataset.ramp", span=_bridge)
MAIN = StepKind("main", "dataset.ramp", span=_main, sustained=True)
REPEAT = StepKind("repeat", "dataset.repeat", conditions.CHECKS_FOR_LEAKS, sustained=True)
ONE_REPLICA = StepKind(
    "one_replica",
    "dataset.one_replica",
    conditions.MEASURES_SCALING,
    opts_out={"replicas": "Only one replica answers in it."},
    judged_exactly=False,
)
SOAK = StepKind(
    "soak",
    "soak.soak",
    conditions.SOAKS,
    sustained=True,
    repeats_records=True,
)
LONG_INPUTS = StepKind(
    "long_inputs",
    "long_inputs.long_inputs",
    conditions.REHEARSES,
    opts_out={
        **_checked_by("long_inputs", "errors", "records", "accuracy_drop", "latency"),
        "batch_size": "A healthy engine queues when long prompts fill its cache.",
        "replicas": "A healthy replica is slow if it happens to get more of the long prompts.",
    },
    judged_exactly=False,
    hard_records=True,
    long_prompts=True,
)
LONG_CONTROL = StepKind(
    "long_control",
    "long_inputs.long_control",
    conditions.REHEARSES,
    opts_out={
        **_checked_by("long_inputs", "errors", "records", "accuracy_drop", "latency"),
        **dict.fromkeys(
            ("answers", "accuracy", "truncation"),
            "Padding makes even a healthy model's answers worse.",
        ),
        "batch_size": "Its purpose is a quiet engine.",
        "fidelity": "It is the control of the padded answers, and has none of its own.",
        "replicas": "It has too few records to tell replicas apart.",
    },
    judged_exactly=False,
    long_prompts=True,
)
REMAINDER = StepKind(
    "remainder",
    "dataset.remainder",
    conditions.NEEDS_A_REMAINDER_STEP,
    opts_out={
        **_checked_by("remainder", "errors", "records"),
        "batch_size": "Its purpose is to run a batch that is not full.",
    },
    judged_exactly=False,
    hard_records=True,
)
MORE_CONTROL = _gathered("more_control")
MORE = _gathered("more")
REUSE = _study_mode("reuse")
RELOAD = _study_mode("reload")

STEPS = {
    kind.name: kind
    for kind in (
        REFERENCE, BRIDGE, MAIN, REPEAT, ONE_REPLICA, SOAK, LONG_INPUTS, LONG_CONTROL, REMAINDER,
        MORE_CONTROL, MORE, REUSE, RELOAD,
    )
}  # fmt: skip
"""In the order in which a stage runs them."""
