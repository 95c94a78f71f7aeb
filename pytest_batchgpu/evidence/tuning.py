"""What ``batchgpu tune`` asks of one of its runs, and what that run's sweep found.

A *sweep* tries a few batch sizes for their speed alone, before the first stage.
"""

import math

from msgspec import Struct

_LEAST_GAIN = 1.05
_SURE = 2.5


class Pace(Struct, frozen=True, kw_only=True):
    """A full engine's speed at one batch size."""

    batch_size: int
    records_per_s: float
    error: float
    """The standard error, as a share of the speed."""
    p99_s: float | None = None
    held: int
    limited_by: str | None = None
    preemptions_per_record: float = 0.0
    in_limits: bool = True
    """Its latencies and its failed requests were within the gates' limits."""

    def seems_to_beat(self, other: "Pace") -> bool:
        """Whether it measured faster by enough to matter. That may be noise."""
        return self.records_per_s > other.records_per_s * _LEAST_GAIN

    def beats(self, other: "Pace") -> bool:
        """Whether it is faster by more than noise, and by enough to matter."""
        noise = math.exp(_SURE * math.hypot(self.error, other.error))
        return self.seems_to_beat(other) and self.records_per_s > other.records_per_s * noise


class Tuning(Struct, kw_only=True):
    key: str
    """A hash of all that the run depends on. A search that resumes keeps a run with its key."""
    sweeps: bool = False
    """Whether to try other batch sizes than the plan's."""
    screens: bool = False
    """It is a short first run, with no bridge steps. Its ramp is judged before any other step."""
    soaks: bool = True
    """Its last stage has a soak, to measure its pace, even without a window."""
    max_spoiled: float | None = None
    """The user's limit on answers that are spoiled since the reference's."""
    reference: str | None = None
    """The reference's run folder. The reference itself has none, and keeps its batch size."""
    drop_below: Pace | None = None
    paces: list[Pace] = []
    """The first is at the plan's batch size."""
    best: Pace | None = None
    dropped: bool = False
