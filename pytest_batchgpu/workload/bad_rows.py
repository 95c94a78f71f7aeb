"""Rows of which no request can be made. Each fails alone, unless most do."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.record import Record

LEFT_OUT = "The rehearsal leaves each out, and batchgpu run gives it an error:"
_NAMED = 5


class RowError(InputError):
    """One row is unusable. The rest of its file may be fine."""

    def __init__(self, where: str, reason: str) -> None:
        super().__init__(f"{where}: {reason}")
        self.reason = reason


class BadRow(NamedTuple):
    row: Row
    id: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.row.where}: {self.reason}"


class BadRows:
    """Counts a file's bad rows, and keeps the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[str] = []

    def add(self, bad: BadRow) -> None:
        self.count += 1
        if len(self._first) < _NAMED:
            self._first.append(str(bad))

    def refuse_if_most(self, good: int) -> None:
        """With most rows bad, the settings are wrong, and not the rows."""
        if self.count > good:
            share = f"{self.count:,} of {units.count(self.count + good, 'row')}"
            raise InputError(f"{self._first[0]} No request can be made of {share}.")

    def notes(self, fate: str) -> list[str]:
        """Return lines that count and name them, if there are any."""
        if not self.count:
            return []
        rest = self.count - len(self._first)
        lines = [*self._first, f"and {rest:,} more"] if rest else self._first
        counted = f"{units.count(self.count, 'row')} cannot be sent. {fate}"
        return [counted, *(f"  {line}" for line in lines)]


def repeated(row: Row, id_: str, first: str) -> BadRow:
    name = row.name_of(["custom_id"]) or "id"
    reason = f"the {name} {one_line(id_)!r} is repeated from {first}. Give each row its own."
    return BadRow(row, id_, reason)


def usable(
    items: Iterable[Record | BadRow], check: Callable[[Record], object], bad: BadRows
) -> Iterator[Record]:
    """Yield the records that have a new id, and for which ``check`` raises no RowError.

    The rest are added to ``bad``. If those are most, it raises at the end.
    """
    seen: dict[str, str] = {}
    for item in items:
        if isinstance(item, BadRow):
            bad.add(item)
        elif item.id in seen:
            bad.add(repeated(item.row, item.id, seen[item.id]))
        else:
            try:
                check(item)
            except RowError as error:
                bad.add(BadRow(item.row, item.id, error.reason))
            else:
                seen[item.id] = item.where
                yield item
    bad.refuse_if_most(len(seen))
