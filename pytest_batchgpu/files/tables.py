"""Writes rows as Parquet, CSV or JSON Lines, without holding them all."""

import csv
import gzip
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.files.cells import Chunks, as_json, as_text, escaped
from pytest_batchgpu.files.rows import suffix_of


def write_table(file: BinaryIO, name: Path, chunks: Chunks, originals: Sequence[Path] = ()) -> None:
    """Write in the format of ``name``. ``originals`` are the rows' own Parquet files."""
    if suffix_of(name) == ".parquet":
        from pytest_batchgpu.files.parquet_writer import write_parquet

        write_parquet(file, chunks, originals)
    elif name.suffix.lower() == ".gz":
        with gzip.open(file, "wb") as compressed:
            write_table(compressed, name.with_suffix(""), chunks)  # type: ignore[arg-type]
    elif suffix_of(name) in (".csv", ".tsv"):
        _write_csv(file, chunks, "," if suffix_of(name) == ".csv" else "\t")
    else:
        file.writelines(as_json(row) + b"\n" for chunk in chunks() for row in chunk)


def _write_csv(file: BinaryIO, chunks: Chunks, delimiter: str) -> None:
    names = [*dict.fromkeys(name for chunk in chunks() for row in chunk for name in row)]

    def write(rows: Iterable[Iterable[object]]) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(map(_cell, row) for row in rows)
        file.write(text.getvalue().encode(errors="replace"))

    write([names])
    for chunk in chunks():
        write(map(row.get, names) for row in chunk)


def _cell(value: object) -> str:
    return "" if value is None or value != value else escaped(as_text(value))
