import gzip
import json
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import as_id
from pytest_batchgpu.files.rows import read_rows

TEXTS = ["caf\u00e9, au; lait", "one\u2028two\x85three\x0cfour"]
JSONL = "".join(
    json.dumps({"id": n, "text": t}, ensure_ascii=False) + "\n" for n, t in enumerate(TEXTS)
)
CSV = "id|text\n" + "".join(f'{n}|"{text}"\n' for n, text in enumerate(TEXTS))
SAVED_AS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "a page of blank lines": lambda text: ("\n" * 100 + text).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "upper case": lambda text: text.replace("text", "TEXT").encode(),
}
FORMS = {
    "d.jsonl": JSONL,
    "d.json": json.dumps({"rows": [json.loads(line) for line in JSONL.split("\n")[:2]]}, indent=1),
    "comma.csv": CSV.replace("|", ","),
    "semicolon.csv": "Export of Monday\n" + CSV.replace("|", ";"),
    "short-title.csv": "ID\nExported today\n" + CSV.replace("|", ";"),
    "prose-title.csv": "ID, 3 May\n" + CSV.replace("|", ","),
    "one-line.json": json.dumps({"rows": [json.loads(line) for line in JSONL.split("\n")[:2]]}),
    "spaced.csv": CSV.replace("|", ", "),
    "d.tsv": CSV.replace("|", "\t"),
    "no-suffix": JSONL,
}


def read(path, on_torn=None):
    return [(as_id(row.get("id")), row.get("text")) for row in read_rows(path, ["id"], on_torn)]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("name", FORMS)
def test_the_way_a_file_was_saved_does_not_matter(project, name, save):
    assert read(project.write(name, save(FORMS[name]))) == [("0", TEXTS[0]), ("1", TEXTS[1])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"id": 1}\n\n{"id": ', "line 3: not valid JSON"),
        ("d.jsonl", b'{"id": 1}\n7\n', "line 2: not a JSON object"),
        ("d.jsonl", b'{"id": 1}\n{"id": "caf\xe9"}\n', "line 2: not valid UTF-8"),
        ("d.jsonl", b'{"id": 1}\n{"id": "\\ud800"}\n', "line 2: not valid JSON"),
        ("d.jsonl", b'{"id": ' + b"[" * 101 + b"]" * 101 + b"}", "nested more than 100"),
        ("d.jsonl", b'{"id": ' + b"[" * 10**5, "line 1"),
        ("d.jsonl", gzip.compress(JSONL.encode())[:-9], "gzip data is damaged"),
        ("d.csv", b"id,text\n1,a\n2,b,c\n", "line 3: 3 fields under a header of 2"),
        ("d.csv", b'id,text\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("d.csv", b"id,ID\n1,2\n", "two columns are named id"),
        ("d.csv", b"id,text,text\n1,2,3\n", "two columns are named text"),
        ("d.csv", b"\n1,a,x\nid,text,y\n2,b,x\n", "If line 3 is the header, it has to come first"),
        ("d.json", b'\n\n[\n{"id": 1},\n{"id"}]', "line 5: not valid JSON"),
        ("d.csv", b"1,a\nid,text\n2,b\n", "If line 2 is the header, it has to come first"),
        (
            "d.csv",
            b"ID\nid;subject\n2;b\n",
            "line 1: this could be the header, and so could line 2",
        ),
        ("d.tsv", b'id\ttext\n1\t"Hi\n2\tb\n3\t5 feet 2"\n', "line 2: a quote .* on line 4"),
        ("d.json", b'{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}', "orient"),
        ("d.csv", b"1,a\n", "a column named id"),
        ("d.csv", "id,text\n1,a\n".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("d.jsonl", JSONL.encode("utf-16-be"), "UTF-16 with no byte-order mark|not valid UTF-8"),
        ("d.parquet", b"PAR1 and no more", "not a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_line(project, name, content, message):
    with pytest.raises(InputError, match=message):
        read(project.write(name, content))


def test_gzip_that_a_kill_cut_short_keeps_its_whole_lines(project):
    compressor = zlib.compressobj(wbits=31)
    flushed = compressor.compress(JSONL.encode()) + compressor.flush(zlib.Z_SYNC_FLUSH)
    torn = []
    assert len(read(project.write("d.jsonl.gz", flushed), torn.append)) == 2
    assert len(torn) == 1


def test_a_file_that_a_browser_unpacked_keeps_its_name(project):
    assert len(read(project.write("d.jsonl.gz", JSONL))) == 2


def test_the_nan_that_python_writes_is_read(project):
    assert read(project.write("d.jsonl", '{"id": 1, "text": "a", "x": NaN}')) == [("1", "a")]


def test_a_record_with_one_list_is_not_taken_for_a_list_of_records(project):
    record = json.dumps({"id": 1, "text": "a", "tags": []}, indent=1)
    assert read(project.write("1.json", record)) == [("1", "a")]


def test_a_label_that_is_a_columns_name_is_still_a_label(project):
    table = "id,text\n1,a\n2,id\n"
    assert read(project.write("d.csv", table)) == [("1", "a"), ("2", "id")]


@pytest.mark.parametrize(
    ("name", "table", "texts"),
    [
        ("d.tsv", 'id\ttext\n1\t"Hi, he said\n2\tb\n', ['"Hi, he said', "b"]),
        ("d.tsv", 'id\ttext\n1\t"Hi" he said\n2\t"b"\n', ['"Hi" he said', '"b"']),
        ("d.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
        ("d.csv", "id,text\n1,    x = 1\n2, b \n", ["    x = 1", " b "]),
        ("d.csv", "text, id\n  a, 1\n", ["  a"]),
        ("d.csv", "id,text,kind\n1,a,Bug\n2,b,ID\n3,c,Question\n", ["a", "b", "c"]),
        ("d.csv", 'id,text\n1,"a\nid,text\nb"\n', ["a\nid,text\nb"]),
    ],
)
def test_cells_are_read_as_they_were_written(project, name, table, texts):
    assert [text for _, text in read(project.write(name, table))] == texts


def test_columns_without_a_name_are_kept(project):
    [row] = read_rows(project.write("d.csv", ",id,,text,\n0,7,x,a,y\n"), ["id"])
    assert list(row.fields.values()) == ["0", "7", "x", "a", "y"]


PIECES = [*(bytes([byte]) for byte in b'{}[]":,;\n\r\0001'), b"id", b"\xff\xfe", b"\x1f\x8b"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(PIECES)).map(b"".join),
    st.sampled_from(["d.jsonl", "d.csv", "d"]),
    st.booleans(),
)
def test_any_bytes_give_rows_or_a_message(project, content, name, tolerant):
    try:
        outcome = read(project.write(name, content), [].append if tolerant else None)
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or name in outcome
