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

    def beats(self, other: "Pace") -> bool:
        """Whether it is faster by more than noise, and by enough to matter."""
        noise = math.exp(_SURE * math.hypot(self.error, other.error))
        return self.records_per_s > other.records_per_s * max(_LEAST_GAIN, noise)


class Tuning(Struct, kw_only=True):
    key: str
    """A hash of all that the run depends on. A search that resumes keeps a run with its key."""
    sweeps: bool = False
    """Whether to try other batch sizes than the plan's."""
    reference: str | None = None
    """The reference's run folder. The reference itself has none, and keeps its batch size."""
    drop_below: Pace | None = None
    paces: list[Pace] = []
    """The first is at the plan's batch size."""
    best: Pace | None = None
    dropped: bool = False
