"""The ``@gate`` decorator, which makes a check into a row of the table of gates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from msgspec import structs

from pytest_batchgpu.checks.verdicts import failed
from pytest_batchgpu.errors import NoEvidence
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import ALWAYS, Condition
from pytest_batchgpu.plan.steps import StepKind
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.validate import extension_options
from pytest_batchgpu.text import escape_controls

LAST = 1000


@dataclass(frozen=True, eq=False)
class Gate:
    """A check, with what a run has to know about it beforehand. ``gate`` describes the fields."""

    name: str
    check: Callable[..., Verdict]
    applies: Callable[[StageEvidence], bool]
    tests: int | Callable[[StageEvidence], int]
    options: type | None
    requires: Condition
    limits: Mapping[str, Condition]
    steps: Sequence[StepKind]
    gathers: bool
    rank: int

    def __post_init__(self) -> None:
        vars(self).update(__name__=self.name, __doc__=self.check.__doc__)

    def __call__(self, stage: StageEvidence) -> Verdict:
        """Judge a stage. Missing evidence is a failure."""
        try:
            own = [self.options_in(stage.run.settings)] if self.options else []
            verdict = self.check(replace(stage, gate=self.name), *own)
        except NoEvidence as missing:
            verdict = failed(str(missing))
        if not isinstance(verdict, Verdict):
            verdict = failed(f"The check returned {verdict!r}. Make it return a Verdict.")
        message = escape_controls(verdict.message)
        return structs.replace(verdict, name=self.name, stage=stage.number, message=message)

    def options_in(self, settings: Settings) -> object:
        return extension_options(settings, self.name, self.options)

    def judges(self, stage: StageEvidence) -> bool:
        is_too_new = self.name in stage.run.predates
        return not is_too_new and self.requires.holds(stage.ahead) and self.applies(stage)

    def tests_at(self, stage: StageEvidence) -> int:
        return self.tests(replace(stage, gate=self.name)) if callable(self.tests) else self.tests

    def limits_set(self, settings: Settings) -> Iterator[tuple[str, Condition]]:
        """Yield the full name of each of its limits that was set, with its condition."""
        for name, condition in self.limits.items():
            key = name if "." in name else f"gates.{name}"
            value_in = attrgetter(key.replace("gates.", "limits."))
            if value_in(settings) != value_in(Settings()):
                yield key, condition


def gate(
    *,
    applies: Callable[[StageEvidence], bool] = lambda _: True,
    tests: int | Callable[[StageEvidence], int] = 0,
    options: type | None = None,
    requires: Condition = ALWAYS,
    limits: Sequence[str] | Mapping[str, Condition] = (),
    steps: Sequence[StepKind] = (),
    gathers: bool = False,
    rank: int = LAST,
) -> Callable[[Callable[..., Verdict]], Gate]:
    """Make a gate of a check: a function from a stage's evidence to a verdict.

    :param applies: Whether it judges a stage. It is asked before the stage runs.
    :param tests: How many statistical tests it makes at a stage. Each gets an equal share of the
        run's false-alarm budget.
    :param options: A dataclass for the table ``[extensions.NAME]``. The check gets it as its
        second argument.

    The rest are for the built-in gates.

    :param requires: Like ``applies``, but it is an error to set one of the gate's limits when no
        stage meets this.
    :param limits: The settings that it checks. Each may have a condition in place of ``requires``.
    :param steps: The steps that run only for this gate, and not when it is deselected.
    :param gathers: It is asked during a stage, which gathers what its verdict ``wants``.
    :param rank: Its place among a stage's gates, lowest first.
    """
    conditions = limits if isinstance(limits, Mapping) else dict.fromkeys(limits, requires)
    return lambda check: Gate(
        check.__name__, check, applies, tests, options, requires, conditions, steps, gathers, rank
    )
