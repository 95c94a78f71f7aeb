"""pytest's account of a run. It is saved beside the evidence in run.json, and no check reads it."""

from msgspec import Struct, field

from pytest_batchgpu.evidence.verdict import Verdict


class SessionRecord(Struct, kw_only=True):
    """Gates are named by their labels, such as ``latency[stage2]``."""

    outside_verdicts: list[Verdict] = field(default_factory=list, name="user_gates")
    """The verdicts of gates that are not built in, whose code a saved run may no longer have."""
    outside_gates: list[str] = field(default_factory=list, name="user_gates_asked")
    """Those gates, whether they were judged or not."""
    narrowed: bool = False
    """Only some of the gates were judged, because of -k, a skip or the like."""
    left_out: list[str] = []
    """The gates that were deselected."""
    skipped: list[str] = []
    """The user's gates, and files of gates, that pytest skipped."""


def skip_notice(gate: str) -> str:
    return f"Your gate {gate} was skipped."
