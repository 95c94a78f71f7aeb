"""batchgpu run, from a dataset to a table."""

import csv
import datetime
import decimal
import json
import signal
import sys
import urllib.request

import pyarrow
import pyarrow.parquet
import pytest
from moto.server import ThreadedMotoServer

from pytest_batchgpu.files.rows import read_rows
from pytest_batchgpu.files.tables import write_table
from tests.night.batches import batch, is_right, kill_at_random, sums
from tests.support import FAKES, FakeServer, read_jsonl, stages, wait_until

ADDED = ["output", "finish_reason", "prompt_tokens", "output_tokens", "error"]
TRANSPORT = {"at", "stream", "stream_options", "cache_salt", "user", "return_token_ids"}


def job(source="in.jsonl", output="out.parquet"):
    return ["run", "--config=pyproject.toml", f"--input={source}", f"--output={output}"]


def rows_of(path):
    return [row.fields for row in read_rows(path, ["id", "output"])]


def bodies(requests):
    kept = ({k: v for k, v in each.items() if k not in TRANSPORT} for each in requests)
    return {json.dumps(each, sort_keys=True) for each in kept}


def schema_of(**properties):
    schema = {"type": "object", "properties": properties}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (sums(20), {}),
        ([row | {"answer": f"#### {n + 2}"} for n, row in enumerate(sums(20))], {}),
        (sums(20), {"prompt": {"template": "{question} ({shelf})", "system": "Add."}}),
        (sums(20), {"prompt": {"chat": False}, "max_tokens": 9, "sampling": {"top_p": 0.5}}),
        (batch(20), {"sampling": {"seed": 3}}),
        (batch(20), {"window": {"duration": "1h", "input": "in.jsonl"}}),
    ],
)
def test_the_server_gets_the_same_requests_from_a_stage_and_from_run(
    project, serve, rows, settings
):
    staged, night = serve(), serve(delay=0.3)
    project.write("in.jsonl", rows)
    project.gate(url=staged.url, dataset="in.jsonl", stage=stages((20, 7)), **settings).expect(0)
    project.batchgpu(*job(output="out.jsonl"), f"--url={night.url}").expect(0)
    sent = bodies(night.stats["requests"])
    assert (len(sent), night.stats["peak"]) == (20, 7)
    assert sent <= bodies(staged.stats["requests"])


def test_the_real_inputs_lines_are_rehearsed_with_no_hidden_limit(project, serve):
    server = serve()
    window = {"duration": "1h", "input": project.write("in.jsonl", batch(30))}
    run = project.gate(
        url=server.url, stage=stages((8, 4), rehearse=True), window=window, job={"schedules": 0}
    )
    lines = [line["body"] for line in batch(30) if f"input:{line['custom_id']}" in str(run.records)]
    assert len(lines) > 20
    assert bodies(lines) <= bodies(server.stats["requests"])


def test_parquet_keeps_its_order_and_types(project, serve):
    table = pyarrow.table(
        {
            "id": [f"r{n}" for n in range(40)],
            "question": pyarrow.array((r["question"] for r in sums(40)), pyarrow.large_string()),
            "small": pyarrow.array([1, None] * 20, pyarrow.int8()),
            "price": [decimal.Decimal("1.50")] * 40,
            "at": pyarrow.array([1_700_000_000_000_000_001] * 40, pyarrow.timestamp("ns", "UTC")),
            "day": [datetime.date(2027, 1, 31)] * 40,
            "tags": [[{"a": b"\xff"}]] * 40,
            "kind": pyarrow.array(["x", "y"] * 20).dictionary_encode(),
            "nothing": pyarrow.nulls(40, pyarrow.float32()),
        }
    )
    pyarrow.parquet.write_table(table, project.path / "in.parquet")
    project.configure(url=serve(per_char=0.001, fail_containing="has 7 ", fail_status=400).url)
    for output in ("out.parquet", "out.csv", "out.jsonl"):
        project.batchgpu(*job("in.parquet", output)).expect(1, "39 done, 1 failed")
        rows = rows_of(project.path / output)
        assert list(rows[0]) == table.column_names + ADDED
        assert [row["id"] for row in rows if row["error"] or not is_right(row)] == ["r7"]
        assert (str(rows[0]["day"]), float(rows[0]["price"])) == ("2027-01-31", 1.5)
        project.batchgpu("audit", "--input=in.parquet", f"--output={output}").expect(
            1, "failed: r7"
        )
    saved = pyarrow.parquet.read_table(project.path / "out.parquet")
    assert saved.select(table.column_names).equals(table)
    assert saved.schema.field("output_tokens").type == pyarrow.int64()


def test_columns_whose_values_fit_no_one_type_become_text(tmp_path):
    chunks = [
        [{"mixed": 1, "grows": None, "wide": 2**60 + 1, "empty": {}}],
        [{"mixed": "a", "grows": {"a": 1}, "wide": 0.5, "late": True}],
        [{"grows": {"b": "x"}}],
    ]
    with (path := tmp_path / "out.parquet").open("wb") as file:
        write_table(file, path, lambda: iter(chunks))
    assert pyarrow.parquet.read_table(path).to_pydict() == {
        "mixed": ["1", "a", None],
        "grows": [None, {"a": 1, "b": None}, {"a": None, "b": "x"}],
        "wide": [str(2**60 + 1), "0.5", None],
        "empty": ["{}", None, None],
        "late": [None, True, None],
    }


def test_structured_output_becomes_columns_and_overwrites_none(project, serve):
    project.write("in.jsonl", sums(3))
    server = serve(answer='{"total": -5, "note": "=1+1", "error": "none", "shelf": 9}')
    project.configure(url=server.url, sampling=schema_of(total={}, note={}, absent={}))
    for output in ("out.parquet", "out.csv"):
        project.batchgpu(*job(output=output)).expect(0)
        project.batchgpu("audit", "--input=in.jsonl", f"--output={output}").expect(0)
    row, cells = (rows_of(project.path / name)[1] for name in ("out.parquet", "out.csv"))
    parsed = {"total": -5, "note": "=1+1", "absent": None, "output.error": "none"}
    assert row.items() >= (parsed | {"output.shelf": 9, "shelf": 1, "error": None}).items()
    assert (cells["total"], cells["note"]) == ("-5", "'=1+1")


@pytest.mark.parametrize(
    ("column", "sampling"), [("Output", {}), ("error", {}), ("label", schema_of(label={}))]
)
def test_a_column_that_would_be_overwritten_is_refused(project, serve, column, sampling):
    project.write("in.jsonl", [*sums(2), sums(3)[2] | {column: "mine"}])
    project.configure(url=(server := serve()).url, sampling=sampling)
    project.batchgpu(*job()).expect(4, f"line 3: the output would overwrite the column '{column}'")
    assert server.stats["count"] == 0


def test_no_text_in_a_csv_is_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    plain = ["-5", "-0.5", "-1e-3", "+7", "a=b", 'say "hi",\nbye']
    rows = [{"=name": each} for each in [*formulas, *plain, -3]]
    with (path := tmp_path / "out.csv").open("wb") as file:
        write_table(file, path, lambda: iter([rows]))
    with path.open(newline="") as file:
        cells = [cell for [cell] in csv.reader(file)]
    assert cells == ["'=name", *(f"'{each}" for each in formulas), *plain, "-3"]


def test_embeddings_become_vectors(project):
    lines = [{"custom_id": n, "url": "/v1/embeddings", "body": {"input": f"{n}"}} for n in range(3)]
    project.write("in.jsonl", lines)
    with FakeServer([sys.executable, str(FAKES / "routes_server.py"), "{}"]) as server:
        project.configure(url=server.url)
        project.batchgpu(*job()).expect(0)
    saved = pyarrow.parquet.read_table(project.path / "out.parquet")
    assert saved.schema.field("output").type.value_type == pyarrow.float64()
    assert len({tuple(vector) for vector in saved["output"].to_pylist()}) == 3


def test_a_table_appears_whole_or_not_at_all_and_grows_with_its_input(project, serve):
    output, server = project.path / "out.csv", serve(delay=0.2)
    project.write("in.jsonl", sums(400))
    project.configure(url=server.url)
    process = project.start("batchgpu", *job(output=output))
    wait_until(lambda: server.stats["count"] > 16)
    process.send_signal(signal.SIGTERM)
    project.finish(process).expect(3)
    assert not output.exists()
    for count in (400, 420):
        project.write("in.jsonl", sums(count))
        project.batchgpu(*job(output=output), "--batch-size=200").expect(0)
        assert [row["id"] for row in rows_of(output) if is_right(row)] == [
            row["id"] for row in sums(count)
        ]
    assert server.stats["count"] == 420
    project.batchgpu(*job(output=output), "--set=max_tokens=9").expect(4, "512 -> 9")


def test_random_kills_leave_each_row_once(project, serve):
    project.write("in.jsonl", sums(1500))
    project.configure(url=serve(delay=0.01).url)
    assert kill_at_random(project, job(), project.path / "out.parquet.journal", 10) >= 7
    project.batchgpu(*job()).expect(0)
    rows = rows_of(project.path / "out.parquet")
    assert [row["id"] for row in rows if is_right(row)] == [row["id"] for row in sums(1500)]


def test_what_is_not_ours_to_replace_is_left_alone(project, serve):
    project.write("in.jsonl", sums(2))
    project.configure(url=serve().url)
    mine = project.write("mine.csv", "id,note\n1,precious\n")
    project.batchgpu(*job(output=mine)).expect(4, "did not write this")
    project.batchgpu(*job(output="in.jsonl")).expect(4, "is the input")
    project.batchgpu(*job(output="out.xlsx")).expect(4, ".parquet, .csv or .jsonl")
    assert mine.read_text() == "id,note\n1,precious\n"


def test_a_journal_that_began_under_a_tables_name_stays_a_journal(project, serve):
    arguments = ["run", "--input=in.jsonl", f"--url={serve().url}"]
    project.write("in.jsonl", batch(3))
    project.batchgpu(*arguments, "--output=out.jsonl").expect(0)
    (project.path / "out.jsonl").rename(project.path / "out.csv")
    project.write("in.jsonl", batch(5))
    project.batchgpu(*arguments, "--output=out.csv").expect(0)
    assert len(read_jsonl(project.path / "out.csv")) == 5


@pytest.fixture
def bucket(project):
    """An S3 server on loopback. It gives a function that puts or gets an object."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    origin = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    project.env |= {"AWS_ENDPOINT_URL": origin, "AWS_EC2_METADATA_DISABLED": "true"}
    project.env |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}

    def call(method, key, content=None):
        headers = {"Content-Type": "application/octet-stream", "Authorization": "AWS test:test"}
        request = urllib.request.Request(f"{origin}/work/{key}", content, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return response.read()

    call("PUT", "")
    yield call
    server.stop()


def test_the_input_and_the_output_can_be_on_object_storage(project, serve, bucket):
    bucket("PUT", "in.jsonl", project.write("local.jsonl", sums(20)).read_bytes())
    source, output = "s3://work/in.jsonl", "s3://work/done/out.parquet"
    project.gate(url=serve().url, dataset=source, stage=stages((20, 4))).expect(0)
    project.batchgpu(*job(source, output), "--state=state").expect(0)
    rows = rows_of(project.write("copy.parquet", bucket("GET", "done/out.parquet")))
    assert (len(rows), all(map(is_right, rows))) == (20, True)
    project.batchgpu("audit", f"--input={source}", "--output=s3://work/done").expect(0, "Clean")
    project.batchgpu("status", output, "--state=state").expect(0, "Finished: 20 done")
    project.batchgpu(*job(source, "s3://nowhere/out.csv")).expect(4, "Cannot write to s3://nowhere")
    project.batchgpu(*job("s3://work/absent.csv")).expect(4, "Cannot read s3://work/absent.csv")
    project.batchgpu(*job("nothing://in.csv")).expect(4, "Cannot reach nothing://in.csv")
