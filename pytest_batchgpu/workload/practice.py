"""Seeded one-step word problems in GSM8K's format, which even a tiny model mostly solves."""

import itertools
import random
from collections.abc import Iterator

from pytest_batchgpu.workload.record import Record

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Kai", "Lena", "Max", "Omar")
_THINGS = ("apples", "books", "coins", "eggs", "kites", "marbles", "pens", "stamps", "toys")
_STORIES = [
    ("+", "{name} has {a} {things} and buys {b} more. How many {things} does {name} have?"),
    ("+", "{name} has {a} {things} and finds {b} more. How many {things} does {name} have?"),
    ("-", "{name} has {a} {things} and loses {b}. How many {things} are left?"),
    ("-", "{name} has {a} {things} and sells {b}. How many {things} are left?"),
]
_Problem = tuple[str, str, int, int, int]


def practice_records(count: int, seed: int = 0) -> list[Record]:
    """Return ``count`` different problems."""
    records = []
    for position, problem in enumerate(itertools.islice(_problems(random.Random(seed)), count)):
        question, answer = _tell(*problem)
        records.append(Record(str(position), question, answer, f"practice, record {position}"))
    return records


def practice_examples() -> list[Record]:
    """Three worked examples, about people who appear in no scored problem."""
    problems = [("Tom", "cups", 0, 3, 4), ("Uma", "hats", 2, 9, 3), ("Vic", "figs", 1, 6, 2)]
    return [Record(f"example-{n}", *_tell(*problem)) for n, problem in enumerate(problems)]


def _problems(rng: random.Random) -> Iterator[_Problem]:
    """Each pass tells every problem once; the next one moves on to larger numbers."""
    for low in itertools.count(5, 6):
        numbers = (range(len(_STORIES)), range(low, low + 6), range(2, 5))
        problems = list(itertools.product(_NAMES, _THINGS, *numbers))
        rng.shuffle(problems)
        yield from problems


def _tell(name: str, things: str, story: int, a: int, b: int) -> tuple[str, str]:
    operator, wording = _STORIES[story]
    result = a + b if operator == "+" else a - b
    question = wording.format(name=name, things=things, a=a, b=b)
    return question, f"{a} {operator} {b} = {result}\n#### {result}"
