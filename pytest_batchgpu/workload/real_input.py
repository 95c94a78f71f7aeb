"""The user's real input: the lengths of all of it, and some of its records to try."""

import heapq
import random
from typing import NamedTuple

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.bad_rows import LEFT_OUT, BadRows, usable
from pytest_batchgpu.workload.dataset import Dataset
from pytest_batchgpu.workload.keys import hash_of, is_deterministic
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.record import Record

SAMPLE_SIZE = 20_000
_LONGEST = 64


class RealInput(NamedTuple):
    lengths: list[int]
    sample: list[Record]
    longest: list[Record]
    notes: list[str]


def read_real_input(path: str, settings: Settings, prompter: Prompter) -> RealInput:
    """Read the file in one pass. Its records have no gold answers, and ids like ``input:7``."""
    rng = random.Random(settings.seed)
    lengths: list[int] = []
    sample: list[Record] = []
    longest: list[tuple[int, int, Record]] = []
    dataset = Dataset(path, settings, is_input=True)
    bad = BadRows()
    sends_each_once = settings.job.command is None
    seen: set[int] = set()
    copies = 0
    for row in usable(dataset, prompter.template.render, bad):
        record = structs.replace(row, id=f"input:{row.id}")
        body = prompter.body(record)
        if sends_each_once and is_deterministic(route_of(body).path, body):
            if (hashed := hash_of([body, (row.body or {}).get("model")])) in seen:
                copies += 1
                continue
            seen.add(hashed)
        position = len(lengths)
        lengths.append(prompt_length(body))
        if position < SAMPLE_SIZE:
            sample.append(record)
        elif (place := rng.randrange(position + 1)) < SAMPLE_SIZE:
            sample[place] = record
        keep = heapq.heappush if position < _LONGEST else heapq.heappushpop
        keep(longest, (lengths[-1], position, record))
    if not lengths:
        raise InputError(f"window.input, {path}, is empty. Name the batch's real input.")
    rng.shuffle(sample)
    notes = [*dataset.source.notes, *prompter.describe(sample[0]), *bad.notes(LEFT_OUT)]
    if copies:
        notes.append(
            f"The forecast leaves out {units.count(copies, 'row')} with the request of an earlier"
            " one, which batchgpu run sends once."
        )
    by_length = [record for *_, record in sorted(longest, reverse=True)]
    return RealInput(lengths, sample, by_length, notes)
