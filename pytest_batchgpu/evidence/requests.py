"""The whole requests of a run's first records, which ``batchgpu run`` sends again as canaries."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from pytest_batchgpu.evidence.records import read_json_lines
from pytest_batchgpu.files.durable import replacing
from pytest_batchgpu.settings.secrets import Redactor

FILE = "requests.jsonl"
MOST_REQUESTS = 500
_MOST_BYTES = 20 * 2**20


class SavedRequest(Struct):
    id: str
    body: dict[str, Any]


def write_requests(folder: Path, requests: Iterable[SavedRequest], redact: Redactor) -> None:
    """Leave out any that holds a secret."""
    with replacing(folder / FILE) as file:
        for line in map(msgspec.json.encode, requests):
            if file.tell() + len(line) < _MOST_BYTES and redact(line.decode()) == line.decode():
                file.write(line + b"\n")


def read_requests(folder: Path) -> list[SavedRequest]:
    """Older runs saved none."""
    return list(read_json_lines(folder / FILE, SavedRequest)) if (folder / FILE).exists() else []
