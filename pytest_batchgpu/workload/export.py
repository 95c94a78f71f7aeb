"""Writes records as rows of their dataset, for a job that reads such a file itself."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from pytest_batchgpu.files.delimited import header_of
from pytest_batchgpu.files.places import place
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.files.rows import form_of, suffix_of
from pytest_batchgpu.settings.schema import Data, Settings
from pytest_batchgpu.workload.dataset import ID_FIELDS
from pytest_batchgpu.workload.record import Record

_encode = msgspec.json.Encoder(enc_hook=str).encode


def export_rows(records: Sequence[Record], settings: Settings, folder: Path) -> Path:
    """Write the records in the dataset file's format, or else as JSON Lines."""
    source = place(settings.dataset)
    rows = [_row(record, settings.data) for record in records]
    form, suffix = (form_of(source), suffix_of(source)) if source.is_file() else ("lines", ".jsonl")
    path = folder / f"rows{'.jsonl' if form in ('database', 'workbook') else suffix}"
    if form == "table":
        prompts = settings.data.prompt_field
        header = header_of(source, [prompts] if prompts else [*filter(None, records[0].fields)])
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(
                file, list(rows[0]), delimiter=header.delimiter, lineterminator="\n"
            )
            if header.number:
                writer.writeheader()
            writer.writerows(rows)
    elif form == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif form == "document":
        path.write_bytes(_encode(rows))
    else:
        path.write_bytes(b"".join(_encode(row) + b"\n" for row in rows))
    return path


def _row(record: Record, data: Data) -> dict[str, Any]:
    """Return the record's row with an id, and without the gold answer, which real input lacks."""
    whole = record.fields or {"question": record.question}
    gold = record.row.name_of(filter(None, [record.roles.answer]))
    fields = {name: value for name, value in whole.items() if name != gold}
    has_id = data.id_field or (data.id_field is None and Row("", fields).name_of(ID_FIELDS))
    return fields if has_id else fields | {"id": record.id}
