"""The most harm that a run's evidence leaves possible."""

from collections.abc import Iterable

from msgspec import Struct

from pytest_batchgpu import units
from pytest_batchgpu.checks.findings import ACCURACY_DROP, BAD_RECORDS
from pytest_batchgpu.checks.gates.fidelity import fidelity
from pytest_batchgpu.evidence.verdict import Verdict


class Bounds(Struct):
    """Each holds at 95% confidence. None was not measured."""

    accuracy_drop: float | None = None
    bad_records: float | None = None

    def in_words(self, *, has_gold: bool) -> str:
        shown = []
        missing = []
        if self.accuracy_drop is not None:
            shown.append(f"accuracy fell by at most {units.points(self.accuracy_drop)}")
        elif has_gold:
            missing.append("a drop in accuracy")
        if self.bad_records is not None:
            share = units.points(self.bad_records).replace(" points", "%")
            shown.append(f"the load swapped, corrupted or looped at most {share} of records")
        else:
            missing.append("swapped or corrupt records")
        sentences = [f"With 95% confidence, {', and '.join(shown)}."] if shown else []
        sentences += [f"Nothing bounds {', or '.join(missing)}."] if missing else []
        return " ".join(sentences)


def bounds_in(verdicts: Iterable[Verdict]) -> Bounds:
    """Return the widest bounds of one stage's verdicts.

    An answer by itself cannot show a swap, so bad records are bounded only beside controls.
    """
    found = [(each.name, *bound) for each in verdicts for bound in each.bounds.items()]
    drops = [bound for _, name, bound in found if name == ACCURACY_DROP.name]
    bad = {gate: bound for gate, name, bound in found if name == BAD_RECORDS.name}
    most_bad = max(bad.values()) if fidelity.name in bad else 1
    return Bounds(max(drops, default=None), most_bad if most_bad < 1 else None)
