"""When and how a job is disturbed, spelled like ``kill@after:40+torn,429@during:3``."""

import re
from typing import Literal, NamedTuple, cast, get_args

from pytest_batchgpu.errors import InputError

Signal = Literal["kill", "term", "term-twice"]
Fault = Literal["429", "429-retry-after", "500", "400", "reset", "hang", "cut", "reorder"]
Kind = Signal | Fault | Literal["outage", "probe"]
Moment = Literal["after", "during", "start", "end", "between"]
SIGNALS: tuple[Kind, ...] = get_args(Signal)
FAULTS: tuple[Kind, ...] = get_args(Fault)
KINDS: tuple[Kind, ...] = (*SIGNALS, "outage", *FAULTS)
MOMENTS: tuple[Moment, ...] = ("after", "during", "start", "end")
_COUNT = r"([1-9]\d{0,9})"
_STOP = re.compile(rf"({'|'.join(KINDS)}|probe)@(?:(start|end)|(after|during):{_COUNT})(\+torn)?")
_OPERATION = r"(?:create|write|write-part|truncate|rename|unlink|sync):[^,:]+?"
_BETWEEN = re.compile(rf"kill@(start|{_OPERATION})\.\.({_OPERATION}):{_COUNT}")


class Stop(NamedTuple):
    kind: Kind
    moment: Moment
    n: int = 1
    """The Nth record since the stop before, or the Nth time that the job is ``between``."""
    torn: bool = False
    between: tuple[str, str] = ("", "")
    """Two operations on the job's files, as patterns such as ``rename:state/*.json``."""

    def __str__(self) -> str:
        if self.moment == "between":
            return f"{self.kind}@{'..'.join(self.between)}:{self.n}"
        nth = f":{self.n}" if self.moment in ("after", "during") else ""
        return f"{self.kind}@{self.moment}{nth}{'+torn' if self.torn else ''}"


Schedule = tuple[Stop, ...]
PROBE: Schedule = (Stop("probe", "start"),)


def format_schedule(schedule: Schedule) -> str:
    return ",".join(map(str, schedule)) or "none"


def parse_schedule(text: str) -> Schedule:
    return () if text == "none" else tuple(_parse_stop(part.strip()) for part in text.split(","))


def _parse_stop(text: str) -> Stop:
    if found := _BETWEEN.fullmatch(text):
        return Stop("kill", "between", int(found[3]), between=(found[1], found[2]))
    if not (found := _STOP.fullmatch(text)):
        raise InputError(
            f"job.schedule has no stop {text!r}. Write KIND@MOMENT, such as kill@after:40, with"
            f" a kind from {', '.join(KINDS)} and the moment start, during:N, after:N or end."
        )
    kind = cast(Kind, found[1])
    moment = cast(Moment, found[2] or found[3])
    return Stop(kind, moment, int(found[4] or 1), bool(found[5]))
