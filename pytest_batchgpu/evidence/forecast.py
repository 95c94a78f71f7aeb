"""The ``window`` entry of report.json."""

from msgspec import Struct


class Cost(Struct, kw_only=True):
    per_batch: float
    per_1000_correct: float | None


class Forecast(Struct, kw_only=True):
    """Times count from the window's start. Infinity, for "never", is written as null."""

    stage: int
    records: int
    measured_on: str
    opens: str | None
    length_s: float
    deadline_s: float
    """The window's length, less the time to hand the GPU back."""
    forecast_s: dict[str, float]
    naive_s: float
    chance: float
    expected_remainder: float
    remainder_p95: float
    most_records: int
    spent_s: dict[str, float]
    cost: dict[str, Cost]
