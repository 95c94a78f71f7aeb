"""What happened when a batch job was stopped and started again."""

from msgspec import Struct, field


class Ids(Struct):
    """How many records, and the first of them."""

    count: int = 0
    first: list[str] = []

    @classmethod
    def of(cls, ids: list[str]) -> "Ids":
        return cls(len(ids), ids[:20])


class StopEvidence(Struct, kw_only=True):
    stop: str
    """The stop in a schedule's notation, such as ``kill@after:40``."""
    at_s: float
    working_s: float = 0.0
    """From the job's first sign of work until this stop was due."""
    restarted_s: float | None = None
    """When the job was started again. None if it survived the stop."""
    recovery_s: float | None = None
    """From the new start until the job sent a request, or its output grew."""
    finished: int = 0
    """Records that had been answered by then."""
    redone: int = 0
    """Of those, how many the job did again straight after this stop."""
    kept: int | None = None
    """Of those, how many the job never did again."""
    between: list[str] = []
    """For a kill between two operations on the job's files: those two."""
    had_saved: bool = False
    """Before such a kill, the job had saved rows, or had just replaced one of its files."""
    struck: list[str] = []
    """For a fault of the engine: the records whose calls it struck."""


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
    missing: Ids = field(default_factory=Ids)
    duplicated: Ids = field(default_factory=Ids)
    unexpected: Ids = field(default_factory=Ids)
    failed: Ids = field(default_factory=Ids)
    misfiled: Ids = field(default_factory=Ids)
    vanished: Ids = field(default_factory=Ids)
    torn: int = 0
    calls: int | None
    """None for a job that loads its own model."""
    repeated_calls: int | None
    answers_matched: int = 0
    """Rows whose answer was recognised as one that the engine gave."""
    invented: Ids = field(default_factory=Ids)
    """Records with a saved answer and no call."""
    reported: Ids = field(default_factory=Ids)
    """Records that a fault struck, and that the job reported as failed."""
    left_undone: int = 0
    """Records that it never got to, because it kept exiting with an error at a refused one."""
    unreadable: bool = False


class Timing(Struct, kw_only=True):
    """The user's job, run without a stop on a sample of the real input."""

    lengths: list[int]
    """Of the prompts that it finished."""
    seconds_per_record: float | None
    """Without its start and its drain. None if it finished too few."""
    stretches_s: list[float] = []
    """The time from one equal share of its records to the next."""
    failure: str | None = None


class SavedAnswer(Struct, array_like=True):
    id: str
    text: str
    """Its start."""
    correct: bool | None
    readable: bool


class Work(Struct, kw_only=True):
    """What the user's job saved in its live trial."""

    field: str | None
    """The one that was scored. With None, the engine's answers to the job's requests were."""
    answers: list[SavedAnswer]
    replies: list[SavedAnswer]
    """Without gold answers: the engine's answers to the job's requests."""
    differences: list[str]
    """How its requests differ from the stage's."""


class Gaps(Struct, kw_only=True):
    """The distinct gaps between two operations of a job on its files."""

    exact: bool
    """They were traced, and not only seen in the files afterwards."""
    found: int = 0
    hit: int = 0


class Resume(Struct, kw_only=True):
    """All the crash trials of one job."""

    builtin_job: bool = field(name="own_job")
    """The job was ``batchgpu run``, because the user named none."""
    batch_size: int
    trials: list[Trial] = []
    from_the_stage: int = 0
    """How many records got the main step's reply, and so never went to the engine."""
    out_of_time: bool = False
    gaps: Gaps | None = None
    traced: bool | None = None
    """Whether a misfiled answer would have been seen."""
    untraced_calls: int = 0
    work: Work | None = None
