"""Reads a Parquet file, a few megabytes at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Broken, Row

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 64
"""In a batch. A file's own sizes are means, and count a repeated value only once."""


def read_parquet(path: Path, broken: Broken) -> Iterator[Row]:
    if not path.is_file():
        raise InputError(f"Cannot read {path}: no such file. Check the path.")
    try:
        rows = (fields for batch in batches_in(path) for fields in _rows_of(batch))
        for number, fields in enumerate(rows, 1):
            yield Row(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        broken(str(path), f"not a whole Parquet file ({error})")


def schema_in(path: Path) -> Any:
    with path.open("rb") as file:
        return _opened(file).schema_arrow


def batches_in(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        table = _opened(file)
        names = table.schema_arrow.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path}: two columns are named {repeated[0]}. Rename one.")
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            rows = max(1, min(_MOST_ROWS, fitting))
            yield from table.iter_batches(rows, row_groups=[number], use_threads=False)


def _opened(file: BinaryIO) -> Any:
    # As nanoseconds, Spark's timestamps would silently wrap around after the year 2262.
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
    )


def _rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for values in zip(*map(_values_of, batch.columns), strict=True):
        yield dict(zip(names, values, strict=True))


def _values_of(column: Any) -> list[Any]:
    """Return a column's values. One that Python cannot hold, as a date past 9999, becomes text."""
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):
        if len(column) == 1:
            return list(column.cast(_with_times_as_text(column.type)).to_pylist())
        return [value for n in range(len(column)) for value in _values_of(column.slice(n, 1))]


def _with_times_as_text(kind: Any) -> Any:
    types = pyarrow.types
    if types.is_struct(kind):
        return pyarrow.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if types.is_map(kind):
        return pyarrow.map_(*map(_with_times_as_text, (kind.key_type, kind.item_type)))
    if types.is_nested(kind):
        return pyarrow.large_list(_with_times_as_text(kind.value_type))
    return pyarrow.string() if types.is_temporal(kind) or types.is_dictionary(kind) else kind
