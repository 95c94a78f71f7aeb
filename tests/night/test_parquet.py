"""From Parquet to Parquet, nothing about the input's columns changes."""

import datetime
import decimal
import uuid

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from pytest_batchgpu.files.parquet_reader import batches_in
from pytest_batchgpu.files.rows import read_rows

FILES = ["--input=in.parquet", "--output=out.parquet"]
FAR_DAYS = [3_000_000, 20_000]
IDS = {
    "decimal": pyarrow.array([decimal.Decimal(10**30 + n) for n in range(2)]),
    "UUID": pyarrow.array([uuid.UUID(int=n).bytes for n in range(2)], pyarrow.binary(16)),
    "date": pyarrow.array([datetime.date(2027, 1, 1 + n) for n in range(2)]),
}
if hasattr(pyarrow, "uuid"):
    IDS["arrow.uuid"] = pyarrow.ExtensionArray.from_storage(pyarrow.uuid(), IDS["UUID"])


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_the_schema_and_every_value_stay(project, scripted, run, ids):
    days = pyarrow.array(FAR_DAYS, pyarrow.date32())
    table = pyarrow.table(
        {
            "id": ids,
            "text": [b"caf\xc3\xa9", b"tea"],
            "until": days,
            "spans": pyarrow.StructArray.from_arrays([days], ["end"]),
            "clock": pyarrow.array([1, 2], pyarrow.time64("ns")),
            "took": pyarrow.array([1, 2], pyarrow.duration("ns")),
            "ratio": [float("nan"), None],
        }
    )
    text = table.schema.field("text").with_nullable(False).with_metadata({"unit": "words"})
    table = table.cast(table.schema.set(1, text).with_metadata({"owner": "support"}))
    pyarrow.parquet.write_table(table, project.path / "in.parquet")

    run(server := scripted(), *FILES).expect(0)
    before, after = (
        pyarrow.parquet.read_table(project.path / f"{n}.parquet") for n in ("in", "out")
    )
    after = after.select(before.column_names)
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.drop_columns("ratio").equals(before.drop_columns("ratio"))
    assert str(after["ratio"].to_pylist()) == "[nan, None]"
    assert sorted(server.prompts) == ["caf\u00e9", "tea"]

    run(server, "--input=in.parquet", "--output=out.csv").expect(0)
    assert "10183-09-21" in (project.path / "out.csv").read_text()
    for output in ("out.parquet", "out.csv"):
        project.batchgpu("audit", "--input=in.parquet", f"--output={output}").expect(0)


def test_pandas_gets_its_index_and_its_types_back(project, scripted, run):
    columns = {"text": ["a", "b"], "stars": pandas.array([1, None], "Int64")}
    frame = pandas.DataFrame(columns, index=pandas.Index(["x", "y"], name="ticket"))
    frame.to_parquet(project.path / "in.parquet")
    run(scripted(), *FILES).expect(0)
    answered = pandas.read_parquet(project.path / "out.parquet")
    pandas.testing.assert_frame_equal(answered[[*columns]], frame)
    assert list(answered["output"]) == ["About a", "About b"]


def test_a_table_from_spark_keeps_its_partitions_and_its_far_times(project, scripted, run):
    never = datetime.datetime(9999, 12, 31)
    spark = {"org.apache.spark.sql.parquet.row.metadata": "only the old columns"}
    for folder, text in [("day=7/town=a%20b", "x"), ("day=8/town=__HIVE_DEFAULT_PARTITION__", "y")]:
        file = project.write(f"in/{folder}/part-0.snappy.parquet", b"")
        table = pyarrow.table({"text": [text], "until": [never]}, metadata=spark)
        pyarrow.parquet.write_table(table, file, use_deprecated_int96_timestamps=True)
    run(scripted(), "--input=in", "--output=out.parquet").expect(0)
    table = pyarrow.parquet.read_table(project.path / "out.parquet")
    assert table.select(["until", "day", "town", "output"]).to_pydict() == {
        "until": [never, never],
        "day": [7, 8],
        "town": ["a b", None],
        "output": ["About x", "About y"],
    }
    assert not table.schema.metadata


def test_large_rows_are_read_a_few_at_a_time(tmp_path):
    table = pyarrow.table({"text": [f"{n:02}" * 250_000 for n in range(40)]})
    pyarrow.parquet.write_table(table, file := tmp_path / "in.parquet")
    assert max(batch.nbytes for batch in batches_in(file)) < 5_000_000
    assert [row.fields["text"] for row in read_rows(file, [])] == table["text"].to_pylist()
