"""batchgpu audit"""

import json
import sqlite3

import pyarrow
import pyarrow.parquet
import pytest

from pytest_batchgpu.cli import main
from tests.night.batches import as_csv, batch

CLEAN = {"missing": [], "duplicated": [], "unexpected": [], "failed": [], "torn": 0}


@pytest.fixture
def audit(project, monkeypatch, capsys):
    """What differs from a clean audit."""
    monkeypatch.chdir(project.path)
    project.write("in.jsonl", batch(4))

    def run(output, *options, source="in.jsonl"):
        status = main(["audit", f"--input={source}", f"--output={output}", "--json", *options])
        printed = capsys.readouterr()
        if status == 4:
            return printed.err
        found = {
            key: value
            for key, value in json.loads(printed.out).items()
            if CLEAN.get(key, value) != value
        }
        assert status == bool(found)
        return found

    return run


def request_with(project, **fields):
    project.write("in.jsonl", [line | {"body": line["body"] | fields} for line in batch(4)])


def result(id_, status=200, error=None):
    return {
        "id": "batch_req",
        "custom_id": id_,
        "response": {"status_code": status, "body": {"choices": [{"text": "4"}]}},
        "error": error,
    }


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["m-2027-01-01"] * 4, {}),
        (["served-name"] * 4, {}),
        (["m", "m", "fallback", "m"], {"failed": ["r2"]}),
        (["m-mini", "m-mini", "m-mini", "m"], {"failed": ["r0", "r1", "r2"]}),
    ],
)
def test_an_output_holds_the_answers_of_one_model(project, audit, names, found):
    request_with(project, model="m")
    rows = [result(f"r{n}") for n in range(4)]
    for row, name in zip(rows, names, strict=True):
        row["response"]["body"]["model"] = name
    assert audit(project.write("out.jsonl", rows)) == found


def test_a_table_is_held_to_its_requests_constraint(project, audit):
    request_with(project, guided_choice=["yes", "no"])
    answers = enumerate(["yes", "no", "Yes, I think so.", "no"])
    rows = [{"custom_id": f"r{n}", "output": text, "finish_reason": "stop"} for n, text in answers]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r2"]}


def test_each_fault_is_listed_by_id(project, audit):
    rows = [result("r1"), result("r1"), result("stray"), result("r2", 400)]
    output = project.write("out.jsonl", rows)
    output.write_text(output.read_text() + json.dumps(result("r3"))[:40] + json.dumps(result("r0")))
    assert audit(output) == {
        "missing": ["r0", "r3"],
        "duplicated": ["r1"],
        "unexpected": ["stray"],
        "failed": ["r2"],
        "torn": 1,
    }


def test_openai_batch_with_and_without_its_error_file(project, audit):
    output = project.write("both/output.jsonl", [result("r3"), result("r0"), result("r1")])
    errors = project.write("both/errors.jsonl", [result("r2", 500), result("r1", 500)])
    assert audit(output) == {"missing": ["r2"]}
    assert audit(output, f"--errors={errors}") == audit("both") == {"failed": ["r2"]}


def test_vllms_errors_are_strings_or_objects(project, audit):
    rows = [
        result("r0"),
        result("r1", error="too long"),
        result("r2", error={"message": "x"}),
        result("r3") | {"response": None},
    ]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r1", "r2", "r3"]}


def test_plain_tables_and_shards(project, audit):
    project.write("numbers.csv", "Key,text\n1,a\n2,b\n3,c\n4,d\n")
    project.write("shards/part-0.jsonl", [{"key": 1, "gist": "a"}, {"key": "2", "gist": 0}])
    project.write("shards/day=2/part-1.csv", "KEY;Gist;error\n3;c;\n")
    pyarrow.parquet.write_table(
        pyarrow.table({"key": [4.0], "gist": ["d"]}), project.path / "shards" / "part-2.parquet"
    )
    for ignored in ("_SUCCESS", "part-0.jsonl.tmp", ".part-0.jsonl", "manifest.json"):
        project.write(f"shards/{ignored}", [{"key": 1} if "part" in ignored else {"rows": 4}])
    assert audit("shards", "--id-field=key", source="numbers.csv") == {}
    project.write("shards/part-2.parquet", b"PAR1")
    assert audit("shards", "--id-field=key", source="numbers.csv") == {"missing": ["4"], "torn": 1}


def test_sagemaker_results_are_matched_by_position(project, audit):
    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        project.write(f"source/{name}", [{"inputs": "one"}, {"inputs": "two"}])
    project.write("source/d.csv", "1,2\n3,4\n")
    project.write("result/a.jsonl.out", '[{"generated_text": "1"}]\n[{"generated_text": "2"}]\n')
    project.write("result/b.jsonl.out", [{"id": "chatcmpl-1", "choices": [{"text": "1"}]}])
    project.write("result/d.csv.out", "0.3\n0.7\n0.9\n")
    assert audit("result", source="source") == {
        "missing": ["b.jsonl:1", "c.jsonl:0", "c.jsonl:1"],
        "unexpected": ["d.csv.out:2"],
    }


def test_rows_without_an_answer_have_failed(project, audit):
    rows = [
        batch(1)[0],
        {"id": "r1", "answer": ""},
        {"id": "r2", "answer": None},
        {"id": "r3", "answer": 0},
    ]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r0", "r1", "r2"]}


def test_a_success_without_an_answer_has_failed(project, audit):
    request_with(project, tools=[{"type": "function", "function": {"name": "save"}}])
    choices = [
        [],
        [{"finish_reason": "abort"}],
        [{"message": {"content": ""}}],
        [{"message": {"content": None, "tool_calls": [{"function": {"name": "save"}}]}}],
    ]
    rows = [
        {"custom_id": f"r{n}", "response": {"body": {"choices": each}}}
        for n, each in enumerate(choices)
    ]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r0", "r1", "r2"]}


def test_an_input_does_not_answer_itself(audit):
    assert audit(".") == {"missing": ["r0", "r1", "r2", "r3"]}


def test_what_cannot_be_audited_is_refused(project, audit):
    assert "does not exist" in audit("nowhere")
    assert "--id-field" in audit(project.write("out.jsonl", [{"key": "r0"}]))
    assert "no records" in audit("out.jsonl", source=project.write("empty.jsonl", ""))
    assert "line 2: the id 'r0' is repeated" in audit(
        "out.jsonl", source=project.write("twice.jsonl", batch(1) * 2)
    )


def test_an_echo_of_the_prompt_does_not_pass_for_an_answer(project, audit):
    rows = [
        {"id": f"r{n}", "prompt": "Hi", "Output": text}
        for n, text in enumerate(["a", "", None, "b"])
    ]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r1", "r2"]}


def test_batch_files_saved_as_tables_keep_their_failures(project, audit):
    project.write("in.csv", as_csv(batch(3)))
    rows = [result("r0"), result("r1", 500), result("r2")]
    assert audit(project.write("out.csv", as_csv(rows)), source="in.csv") == {"failed": ["r1"]}
    assert audit("out.csv", source="in.jsonl") == {"failed": ["r1"], "missing": ["r3"]}
    assert audit(project.write("copy.csv", as_csv(batch(4)))) == {
        "failed": ["r0", "r1", "r2", "r3"]
    }


def test_rows_of_only_an_id_have_no_answer(project):
    project.write("in.jsonl", batch(2))
    project.write("out.csv", "id\nr0\nr1\n")
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.csv").expect(
        1, "only an id: 2 rows", "--answer-field"
    )


def test_a_models_json_answer_is_not_an_http_response(project, audit):
    rows = [{"id": f"r{n}", "response": '{"status_code": 404}'} for n in range(4)]
    assert audit(project.write("out.jsonl", rows)) == {}


def test_ids_that_a_spreadsheet_made_floats_of_still_match(project, audit):
    project.write("in.csv", "id,text\n1,a\n2.0,b\n3,c\n")
    project.write("out.csv", "id,output\n1.0,a\n2,b\n3.0,c\n3,c\n")
    assert audit("out.csv", source="in.csv") == {"duplicated": ["3"]}


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("status_code", "200.0", "500.0"), ("error", "0.0", "1.0"), ("success", "1", "0")],
)
def test_a_status_or_flag_that_was_saved_as_a_number_is_read(project, audit, column, good, bad):
    rows = [f"r{n},some text,{bad if n == 2 else good}\n" for n in range(4)]
    output = project.write("out.csv", "".join([f"id,output,{column}\n", *rows]))
    assert audit(output) == {"failed": ["r2"]}


def test_a_batch_results_status_may_have_become_a_float(project, audit):
    rows = [result(f"r{n}", 500.0 if n == 2 else 200.0) for n in range(4)]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r2"]}


def test_an_error_hides_the_secrets_in_a_url(audit):
    message = audit("out.jsonl", source="memory://me:hunter22@bucket/in.jsonl?sig=abcdefgh")
    assert "memory://me:***@bucket/in.jsonl?sig=***" in message


PROMPTS = [{"id": id_, "text": f"Name fruit {id_}", "label": "x", "note": None} for id_ in "abc"]
CHAT = {"choices": [{"message": {"content": "Pear"}, "finish_reason": "stop"}]}


def claude(reason="end_turn", text="Pear"):
    message = {"content": [{"type": "text", "text": text}], "stop_reason": reason}
    return {"result": {"type": "succeeded", "message": message}}


def gemini(reason="STOP", status=""):
    candidate = {"content": {"parts": [{"text": "Pear"}]}, "finishReason": reason}
    return {"status": status, "request": {}, "response": {"candidates": [candidate]}}


def ray(text, error=None):
    return {"generated_text": text, "__inference_error__": {"message": error}}


@pytest.fixture
def answered(project, audit):
    """Audit the input's rows with these columns added."""
    project.write("in.jsonl", PROMPTS)

    def run(added, *options):
        rows = [given | more for given, more in zip(PROMPTS, added, strict=True)]
        return audit(project.write("out.jsonl", rows), *options)

    return run


@pytest.mark.parametrize(
    "added",
    [
        [claude(), {"result": {"type": "errored"}}, {"result": {"type": "expired"}}],
        [claude(), claude("refusal"), claude(text=" ")],
        [gemini(), gemini("SAFETY"), gemini(status="Bad Request") | {"response": {}}],
        [ray("Pear"), ray("Pe", "out of memory"), ray("")],
        [{"modelOutput": CHAT}, {"error": {"errorCode": 400}}, {"modelOutput": {}}],
        [{"response": {"body": each}} for each in (CHAT, {}, None)],
        [{"gist": each} for each in ("Pear", float("nan"), " \n")],
        [{"gist": each} for each in (["Pear"], [], "[]")],
        [{"embedding": each} for each in ([0.5, 1], [0.5, float("nan")], "NaN")],
        [{"gist": {"a": None, "b": each}} for each in (0, None, "")],
        [{"note": "Pear"}, {}, {"note": ""}],
        [{"gist": "Pear", "status": each} for each in ("ok", "failed", 500)],
        [{"gist": "None", "finish_reason": each} for each in ("stop", "error", None)],
        [{"gist": each, "latency_s": 2, "model": "m"} for each in ("Pear", None, None)],
    ],
)
def test_only_the_first_row_has_an_answer(answered, added):
    assert answered(added) == {"failed": ["b", "c"]}


@pytest.mark.parametrize("added", [{}, {"summary": None}, {"answer": None, "worker": "gpu0"}])
def test_a_copy_of_the_input_or_a_column_of_null_has_no_answer(answered, added):
    assert answered([added] * 3) == {"failed": ["a", "b", "c"]}


def test_an_ambiguous_answer_is_asked_for(answered):
    added = [{"gist": {"tags": [each]}, "worker": "gpu0"} for each in ("Pear", None)]
    added.append({"worker": "gpu0"})
    assert "line 3: the answer could be gist, worker" in answered(added)
    assert answered(added, "--answer-field=gist.tags.0") == {"failed": ["b", "c"]}


def test_a_column_that_the_job_overwrote_has_to_be_named_and_to_differ(answered):
    added = [{"label": each} for each in "xyz"]
    assert answered(added) == answered([{}] * 3, "--answer-field=label") == {"failed": [*"abc"]}
    assert answered(added, "--answer-field=label") == {}


def test_cut_off_answers_are_counted(project, answered):
    plain = {"output": "Pe", "finish_reason": "length"}
    rows = [plain, claude("max_tokens"), gemini("MAX_TOKENS")]
    assert answered(rows, "--set=gates.max_truncated=1") == {}
    project.batchgpu("audit", "--input=in.jsonl", "--output=out.jsonl").expect(
        1, "Cut off at the token limit: 3 answers", "above gates.max_truncated"
    )


@pytest.mark.parametrize(
    "content",
    [
        '[{"generated_text": "Pear"}]{"error": "too long"}[{"generated_text": ""}]',
        '{"predictions": ["Pear", null]}{"predictions": [""]}',
        '{"id": "c", "SageMakerOutput": []}{"error": 1}{"id": "a", "SageMakerOutput": 1}',
        '"Pear"""" "',
    ],
)
def test_sagemaker_output_without_newlines(project, audit, content):
    project.write("in.jsonl", PROMPTS)
    assert audit(project.write("in.jsonl.out", content)) == {"failed": ["b", "c"]}


def test_sagemaker_output_that_is_one_huge_torn_line(project, audit):
    project.write("in.jsonl", PROMPTS)
    content = (json.dumps({"generated_text": "x" * 2**20}) * 3)[:-1]
    assert audit(project.write("in.jsonl.out", content)) == {"missing": ["c"], "torn": 1}


def test_sqlite_is_read_with_its_log_and_left_as_it_is(project, audit):
    project.write("in.jsonl", PROMPTS)
    (folder := project.path / "out").mkdir()
    database = sqlite3.connect(folder / "job.db")
    database.executescript("""
        PRAGMA journal_mode = WAL;
        CREATE TABLE queue (id); CREATE TABLE "the results" (id, answer);
        INSERT INTO "the results" VALUES ('a', 'Pear'), ('b', NULL), ('a', 'Fig');
    """)
    before = {file: file.read_bytes() for file in folder.iterdir() if "shm" not in file.name}
    expected = {"duplicated": ["a"], "failed": ["b"], "missing": ["c"]}
    assert audit("out") == audit("out/job.db") == expected
    assert "several tables" in audit("out", "--answer-field=other")
    assert all(file.read_bytes() == content for file, content in before.items())
    database.close()


def test_tables_without_ids_are_matched_by_their_prompts(project, audit):
    project.write("in.csv", "text\nHi\n=Bye\nHi\nLast\n")
    project.write("out.csv", "text,gist\n'=Bye,b\nHi,a\nHi,\nOther,c\n")
    expected = {"failed": ["2"], "missing": ["3"], "unexpected": ["Other"]}
    assert audit("out.csv", source="in.csv") == expected


def candidate(*parts, reason="STOP"):
    return {"candidates": [{"content": {"parts": list(parts)}, "finishReason": reason}]}


def nova(*blocks, reason="end_turn"):
    return {"output": {"message": {"content": list(blocks)}}, "stopReason": reason}


CALL = {"text": None, "functionCall": {"name": "go"}}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (candidate({"text": "4"}), candidate({"text": None})),
        (candidate({"text": "4"}, {"thoughtSignature": "x"}), candidate({"thoughtSignature": "x"})),
        (candidate(CALL), candidate(CALL, reason="MAX_TOKENS")),
        (nova({"text": "4"}), nova({"text": ""})),
        (
            nova({"text": "4"}),
            nova(
                {
                    "text": "No.",
                },
                reason="content_filtered",
            ),
        ),
        (nova({"toolUse": {"name": "go"}}), nova({"reasoningContent": {"text": "Hm"}})),
        ({"generation": "4", "stop_reason": "stop"}, {"generation": " ", "stop_reason": "stop"}),
    ],
)
def test_a_vendors_reply_that_says_nothing_has_failed(project, audit, good, bad):
    rows = [{"recordId": f"r{n}", "modelOutput": good if n else bad} for n in range(4)]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r0"]}


@pytest.mark.parametrize(
    "first",
    [
        {"custom_id": "r0", "status": "done", "status_code": 500, "output": "Server Error"},
        {"custom_id": "r0", "response": {"status_code": 200, "request_id": "x"}},
    ],
    ids=["a status beside a code", "no body"],
)
def test_a_good_status_does_not_hide_a_failure(project, audit, first):
    rows = [first, *(result(f"r{n}") for n in (1, 2, 3))]
    assert audit(project.write("out.jsonl", rows)) == {"failed": ["r0"]}
