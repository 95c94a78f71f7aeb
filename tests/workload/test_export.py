import json

import pyarrow
import pyarrow.parquet
import pytest

from pytest_batchgpu.files.rows import form_of, read_rows
from pytest_batchgpu.settings.schema import Data, Settings
from pytest_batchgpu.workload.export import export_rows
from pytest_batchgpu.workload.workload import load_workload
from tests.night.batches import as_csv

ROWS = [{"Text": 'a; "b"\nc', "Answer": "1"}, {"Text": "d", "Answer": "2"}]
SAVED = {
    "list.json": json.dumps(ROWS),
    "d.csv": "Answer, key for May\n" + as_csv(ROWS),
    "d.txt": as_csv(ROWS),
}


@pytest.mark.parametrize(
    "name", ["d.jsonl", "lines.json", "list.json", "d.csv", "d.txt", "d.parquet"]
)
def test_rows_keep_their_format_gain_an_id_and_lose_the_gold_answer(project, tmp_path, name):
    source = project.write(name, SAVED.get(name, ROWS))
    if name == "d.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), source)
    settings = Settings(dataset=str(source))
    records = sorted(load_workload(settings), key=lambda record: record.id)
    exported = export_rows(records, settings, tmp_path)
    assert (exported.suffix, form_of(exported)) == (source.suffix, form_of(source))
    assert (b"Text;id" in exported.read_bytes()) == (form_of(source) == "table")
    assert [row.fields for row in read_rows(exported, ["id"])] == [
        {"Text": row["Text"], "id": str(n)} for n, row in enumerate(ROWS)
    ]


def test_a_table_without_a_header_gets_none(project, tmp_path):
    source = project.write("d.tsv", "Two and two?\t4\n")
    settings = Settings(dataset=str(source), data=Data(prompt_field="0", answer_field="1"))
    exported = export_rows(list(load_workload(settings)), settings, tmp_path)
    assert exported.read_text() == "Two and two?\t0\n"
