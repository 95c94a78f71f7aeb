"""One gate's judgement of one stage."""

from typing import Literal

from msgspec import Struct

Want = Literal["pairs", "answers", "repeats", "noise", "scores", "controls"]
"""Evidence that a stage can gather. stages/gathering.py says what each kind is."""


class LabelChange(Struct):
    """The records whose label, or whose value of a field, went from one value to another."""

    when: str
    field: str
    old: str
    new: str
    ids: list[str]


class Verdict(Struct, kw_only=True):
    name: str = ""
    stage: int = 0
    verdict: Literal["pass", "fail", "inconclusive", "skip"]
    observed: float | None = None
    """None if there was nothing to observe, or if it was infinite."""
    limit: float | None = None
    samples: int = 0
    message: str
    unproven: list[str] = []
    bounds: dict[str, float] = {}
    """The most harm of each kind that its evidence leaves possible, at 95% confidence."""
    changes: list[LabelChange] = []
    wants: list[Want] = []

    def __bool__(self) -> bool:
        """Raise for a failure, so that ``assert verdict`` and ``a and b`` cannot pass it by."""
        if self.failed:
            raise AssertionError(self.message)
        return True

    @property
    def failed(self) -> bool:
        """An inconclusive gate fails its test and stops the run too."""
        return self.verdict in ("fail", "inconclusive")

    @property
    def label(self) -> str:
        return label(self.name, self.stage)


def label(gate: str, stage: int) -> str:
    """Name a gate at one stage, as pytest's ids do."""
    return f"{gate}[stage{stage}]"
