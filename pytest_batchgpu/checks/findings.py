"""What a measure found in some answers, before anything is decided about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.evidence.bounds import Margin
from pytest_batchgpu.evidence.verdict import Verdict, Want
from pytest_batchgpu.stats import fisher

EXAMPLES = 3
"""How many records a finding shows."""
_LOOKS = 4
"""Fisher's test is valid for one look, and the controls can double about so many times."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    harm: Harm
    summary: str
    """What was measured, in words that hold whatever the verdict."""
    details: Sequence[str] = ()
    """Advice and examples, which are shown unless it passes."""
    tolerance: float = 0.0
    """The harm that a healthy engine has too, or that a limit allows."""
    control: Harm | None = None
    """The same count in other answers, which it has to exceed as well."""
    is_limit: bool = False
    """The tolerance is a limit, so an engine that is past it is no healthy one."""
    is_past_limit: bool = False
    """Its figure is on the wrong side of a limit, and no other step will settle that."""
    is_near_limit: bool = False
    """It was past its limit before more was gathered. One lucky round must not end the search."""
    margin: Margin | None = None
    is_claimed: bool = True
    """A pass states its bound. Otherwise its margin only says what harm the user accepts."""
    wider_bound: float | None = None
    """In place of the harm's own bound, for a measure that cannot see every case."""
    looks: int = 1
    """How many tests it is the worst of. Its level is divided by this."""
    is_quiet: bool = False
    """A pass is not worth a line."""
    wants: Want | None = None
    """The evidence that would settle it."""
    observed: float | None = None
    limit: float | None = None
    """These two are for the verdict, if they are not the harm's mean and its margin."""
    unproven: Sequence[str] = ()

    def p_value(self) -> float:
        return max(self.harm.p_value(self.tolerance), min(1, _LOOKS * self._by_the_control()))

    def chance(self) -> float:
        return max(self.harm.chance(self.tolerance), self._by_the_control())

    def suspicion(self) -> float:
        """Return its chance if the control's rate were exact: what more controls could show."""
        return self.harm.chance(max(self.tolerance, self.control.mean if self.control else 0))

    def times(self, factor: float) -> "Finding":
        control = self.control and self.control.times(factor)
        return replace(self, harm=self.harm.times(factor), control=control)

    def _by_the_control(self) -> float:
        if self.control is None:
            return 0.0
        theirs = round(self.control.total), self.control.records
        return fisher(*theirs, round(self.harm.total), self.harm.records)

    @cached_property
    def bound(self) -> float:
        return min(1, self.harm.most() if self.wider_bound is None else self.wider_bound)


Part = Finding | Verdict
"""What a gate's rules yield. A rule that needs no statistics gives its verdict itself."""
