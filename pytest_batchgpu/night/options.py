"""The options of a job. docs/command.md describes each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

REDO_ALL = "all"
REDO_CUT_OFF = "cut-off"
HOW_TO_START_ANEW = "pass --redo all to do every row again, or pass a new --output"


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    input: str
    output: Path
    config: Path | None = None
    assignments: Sequence[str] = ()
    """Settings, each as KEY=VALUE."""
    rehearsal: Path | None = None
    state: Path | None = None
    url: Sequence[str] | None = None
    model: str | None = None
    engine: str | None = None
    batch_size: int | None = None
    until: str | None = None
    retry_failed: bool = False
    redo: str | None = None
    dry_run: bool = False
    attempts: int = 5
    grace: float = 20.0
    patience: float = 300.0
