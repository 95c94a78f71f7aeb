"""The most harm that a run's evidence leaves possible."""

from collections.abc import Iterable

from pytest_batchgpu.checks.gates.fidelity import fidelity
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP, BAD_RECORDS, Bounds
from pytest_batchgpu.evidence.verdict import Verdict


def bounds_in(verdicts: Iterable[Verdict]) -> Bounds:
    """Return the widest bounds of one stage's verdicts.

    An answer by itself cannot show a swap, so bad records are bounded only beside controls.
    """
    found = [(each.name, *bound) for each in verdicts for bound in each.bounds.items()]
    drops = [bound for _, name, bound in found if name == ACCURACY_DROP.name]
    bad = {gate: bound for gate, name, bound in found if name == BAD_RECORDS.name}
    most_bad = max(bad.values()) if fidelity.name in bad else 1
    return Bounds(max(drops, default=None), most_bad if most_bad < 1 else None)
