"""The harm that a pass has to rule out, and the most that its evidence leaves possible."""

from typing import NamedTuple

from msgspec import Struct

from pytest_batchgpu import units
from pytest_batchgpu.settings.schema import Limits


class Margin(NamedTuple):
    """One kind of harm, and how much of it a pass has to rule out."""

    name: str
    """Its key in a verdict's ``bounds``. Its setting is this, after "max_"."""
    default: float

    def asked_in(self, limits: Limits) -> float | None:
        asked: float | None = getattr(limits, f"max_{self.name}")
        return asked

    def size_in(self, limits: Limits) -> float:
        asked = self.asked_in(limits)
        return self.default if asked is None else asked


ACCURACY_DROP = Margin("accuracy_drop", 0.03)
BAD_RECORDS = Margin("bad_records", 0.01)


class Bounds(Struct):
    """Each holds at 95% confidence. None was not measured."""

    accuracy_drop: float | None = None
    bad_records: float | None = None

    def claim(self) -> str:
        """State the bounds that were measured, in one sentence."""
        shown = []
        if self.accuracy_drop is not None:
            shown.append(f"accuracy fell by at most {units.points(self.accuracy_drop)}")
        if self.bad_records is not None:
            share = units.at_most(self.bad_records)
            shown.append(f"the load swapped, corrupted or looped at most {share} of records")
        return f"With 95% confidence, {', and '.join(shown)}." if shown else ""

    def in_words(self, *, has_gold: bool) -> str:
        """State them, and then say which are missing."""
        missing = []
        if has_gold and self.accuracy_drop is None:
            missing.append("a drop in accuracy")
        if self.bad_records is None:
            missing.append("swapped or corrupt records")
        if not missing:
            return self.claim()
        return f"{self.claim()} Nothing bounds {', or '.join(missing)}.".lstrip()
