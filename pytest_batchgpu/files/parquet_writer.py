"""Writes rows as Parquet.

A column that comes from Parquet files is copied from them, so that nothing about it changes. Any
other gets the type that its values fit, or else becomes text.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from pytest_batchgpu.files.cells import Chunks, as_text
from pytest_batchgpu.files.parquet_reader import batches_in, schema_in

_MISFITS = (pyarrow.ArrowException, OverflowError)
_LISTS_OF_COLUMNS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")
"""Metadata that their readers trust over the file's own schema. It would hide added columns."""


class _Originals:
    """The columns on which some Parquet files agree, and their values, in the order of the rows."""

    def __init__(self, files: Sequence[Path]) -> None:
        schemas = list(map(schema_in, files))
        self.fields = _common_fields(schemas)
        metadata = (schemas[0].metadata if schemas else None) or {}
        self.metadata = {k: v for k, v in metadata.items() if k not in _LISTS_OF_COLUMNS}
        self._batches = (batch for file in files for batch in batches_in(file))
        self._rest: Any = None

    def take(self, count: int) -> dict[str, Any]:
        """Return the next rows, by column."""
        batches = []
        while count and self.fields:
            batch = self._rest or next(self._batches)
            batches.append(batch.slice(0, count))
            self._rest = batch.slice(count) if count < len(batch) else None
            count -= len(batches[-1])
        return {
            name: pyarrow.chunked_array([batch[name] for batch in batches], field.type)
            for name, field in self.fields.items()
        }


def write_parquet(file: BinaryIO, chunks: Chunks, originals: Sequence[Path]) -> None:
    """``originals`` are the Parquet files that the rows were read from, if there are any."""
    types, as_json = _columns(chunks, _Originals(originals).fields)
    while misfit := _try_to_write(file, chunks, _Originals(originals), types, as_json):
        as_json.add(misfit)  # Such as an integer that the floats beside it cannot hold.
        file.seek(0)
        file.truncate()


def _try_to_write(
    file: BinaryIO, chunks: Chunks, originals: _Originals, types: dict[str, Any], as_json: set[str]
) -> str | None:
    """Return None, or else the name of a column that does not fit its type."""
    types = types | dict.fromkeys(as_json, pyarrow.string())
    fields = [originals.fields.get(name) or (name, kind) for name, kind in types.items()]
    schema = pyarrow.schema(fields, originals.metadata or None)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for chunk in chunks():
            columns = originals.take(len(chunk))
            for name in types.keys() - columns.keys():
                values = [row.get(name) for row in chunk]
                if name in as_json:
                    values = [None if each is None else as_text(each) for each in values]
                try:
                    columns[name] = pyarrow.array(values, types[name])
                except _MISFITS:
                    if name in as_json:
                        raise
                    return name
            writer.write_table(pyarrow.table(columns, schema=schema))
    return None


def _common_fields(schemas: Sequence[Any]) -> dict[str, Any]:
    common = {}
    for field in schemas[0] if schemas else ():
        if all(field.name in schema.names for schema in schemas):
            twins = [schema.field(field.name) for schema in schemas]
            if all(twin.type == field.type for twin in twins):
                common[field.name] = field.with_nullable(any(twin.nullable for twin in twins))
    return common


def _columns(chunks: Chunks, copied: Collection[str]) -> tuple[dict[str, Any], set[str]]:
    """Return each column's type, and the names of those that have to be text."""
    types: dict[str, Any] = {}
    as_json: set[str] = set()
    for chunk in chunks():
        for name in dict.fromkeys(name for row in chunk for name in row):
            kind = types.setdefault(name, pyarrow.null())
            if name not in copied and name not in as_json:
                try:
                    types[name] = _wider(kind, pyarrow.array([r.get(name) for r in chunk]).type)
                except _MISFITS:
                    as_json.add(name)
    types |= {name: pyarrow.string() for name in types if types[name] == "null"}
    return types, as_json | {name for name, kind in types.items() if _has_no_fields(kind)}


def _wider(one: Any, other: Any) -> Any:
    schemas = [pyarrow.schema({"": kind}) for kind in (one, other)]
    return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]


def _has_no_fields(kind: Any) -> bool:
    """Whether it holds an object without fields, which Parquet cannot store."""
    inner = [kind.field(number).type for number in range(kind.num_fields)]
    return (pyarrow.types.is_struct(kind) and not inner) or any(map(_has_no_fields, inner))
