"""A job's operations on its files, such as ``rename:state/next``, and the kills between them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

from pytest_batchgpu.crash.schedule import Stop

Gap = tuple[str, str]
"""Two operations that follow each other. The first of all follows "start"."""
SCRATCH = "scratch"
"""The job's folder for what a lost machine takes with it."""
_VARIES = re.compile(r"\d|tmp\w{6}")
_MOST_OWN_NAMES = 6
_LATE = 0.9


class Follower:
    """Logs the gaps of one start of a job, and says when a stop between two of them is due."""

    def __init__(self, *, exact: bool) -> None:
        """Unless it is ``exact``, it hears of an operation only afterwards."""
        self.log: list[Gap] = []
        self.exact = exact
        self._latest = "start"
        self._latest_of: dict[int, str] = {}
        self.arm(None)

    def arm(self, stop: Stop | None) -> None:
        self._stop = stop if stop and stop.moment == "between" else None
        self._seen = 0

    def is_due_at(self, thread: int, operation: str, path: str) -> bool:
        if PurePath(path).parts[:1] == (SCRATCH,):
            return False
        name = f"{operation}:{path}"
        gap = (self._latest_of.get(thread, self._latest), name) if self.exact else (name, "write:*")
        self._latest = self._latest_of[thread] = name
        self.log.append(gap)
        if self._stop is None:
            return False
        before, after = self._stop.between
        if _fits(gap, (before, after if self.exact else "*")):
            self._seen += 1
        return self._seen == self._stop.n


def kills_in(log: Sequence[Gap]) -> list[Stop]:
    """Return one late kill for each distinct gap, with those that come round again first."""
    paths = {name.partition(":")[2] for gap in log for name in gap}
    crowds = Counter(_pattern(path, vague=True) for path in paths if not _VARIES.search(path))

    def general(name: str) -> str:
        operation, _, path = name.partition(":")
        is_one_of_many = crowds[_pattern(path, vague=True)] > _MOST_OWN_NAMES
        return f"{operation}:{_pattern(path, vague=is_one_of_many)}" if path else name

    counts = Counter(log)
    kills = []
    for pattern in dict.fromkeys((general(before), general(after)) for before, after in counts):
        times = sum(count for gap, count in counts.items() if _fits(gap, pattern))
        kills.append(Stop("kill", "between", math.ceil(_LATE * times), between=pattern))
    return sorted(kills, key=lambda stop: stop.n == 1)


def vaguer(stop: Stop) -> Stop:
    """Return a stop that is likelier to land, for a job that never does the same twice."""
    before, after = (
        f"{operation}:{_pattern(path, vague=True)}" if path else operation
        for operation, _, path in (name.partition(":") for name in stop.between)
    )
    return stop._replace(n=max(1, stop.n // 3), between=(before, after))


def _fits(gap: Gap, pattern: Gap) -> bool:
    return all(map(fnmatchcase, gap, pattern))


def _pattern(path: str, *, vague: bool) -> str:
    """Keep only the suffix of a name that has a number or random letters in it."""
    *folders, name = PurePath(path).parts or [path]
    suffix = PurePath(name).suffix
    if not suffix[1:].isalpha():
        suffix = ""
    folders = ["*" if _VARIES.search(folder) else folder for folder in folders]
    name = f"*{suffix}" if vague or _VARIES.search(name) else name
    return re.sub(r"[,:\[\]\s]|\.(?=\.)", "?", "/".join([*folders, name]))
