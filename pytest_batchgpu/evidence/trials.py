"""What happened when a batch job was stopped and started again."""

from msgspec import Struct


class Ids(Struct):
    """How many records, and the first of them."""

    count: int = 0
    first: list[str] = []

    @classmethod
    def of(cls, ids: list[str]) -> "Ids":
        return cls(len(ids), ids[:20])


class StopEvidence(Struct, kw_only=True):
    stop: str
    """As a schedule spells it."""
    at_s: float
    working_s: float = 0.0
    """From the job's first sign of work until this stop was due."""
    restarted_s: float | None = None
    """None if the job lived through it."""
    recovery_s: float | None = None
    """From the new start until the job sent a request, or its output grew."""
    finished: int = 0
    """Records that had been answered by then."""
    redone: int = 0
    """Of those, how many the job did again straight after this stop."""


class Trial(Struct, kw_only=True):
    """One job, run to its end under one schedule of stops."""

    schedule: str
    live: bool
    """Against the real engine, and not a replay of its answers."""
    records: int
    elapsed_s: float
    stops: list[StopEvidence]
    """Those that landed before the job ended."""
    failure: str | None
    """Why the job did not finish."""
    missing: Ids
    duplicated: Ids
    unexpected: Ids
    failed: Ids
    misfiled: Ids
    vanished: Ids
    torn: int
    calls: int | None
    """None for a job that loads its own model."""
    repeated_calls: int | None
    answers_matched: int
    """Rows whose answer was recognised as one that the engine gave."""


class Resume(Struct, kw_only=True):
    own_job: bool
    batch_size: int
    trials: list[Trial] = []
    out_of_time: bool = False
