"""Past each stated limit, the product refuses clearly, in a process whose memory is capped."""

import gzip
import resource

import pytest

from tests.night.batches import batch
from tests.support import read_jsonl, stages

CAP = 512 * 2**20
MIB = 2**20


def capped(project, program, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))

    return project.finish(project.start(program, *arguments, preexec_fn=cap))


def bomb(start, piece, mebibytes):
    """Small on disk, because gzip members can be repeated."""
    return gzip.compress(start) + gzip.compress(piece * (MIB // len(piece))) * mebibytes


FILES = {
    "line": (bomb(b'{"id": "', b"x", 2048), "line 1: longer than the limit"),
    "document": (bomb(b"[\n", b'"' + b"x" * 4000 + b'",\n', 2048), "larger than the limit"),
    "quoted cell": (
        bomb(b'custom_id,text\n1,"', b"x" * 999 + b"\n", 2048),
        "line 2: this row is longer",
    ),
    "quoted cells": (
        bomb(b"custom_id,text\n", b'"%s\n",' % (b"x" * 999), 2048),
        "this row is longer",
    ),
    "nesting": (bomb(b'{"id": ', b"[", 16), "nested more than 100"),
}
READERS = {
    "dataset": ["pytest", "--gpu-stage=1", "--gpu-url=http://127.0.0.1:1", "--gpu-dataset=big.gz"],
    "run": ["batchgpu", "run", "--input=big.gz", "--output=out", "--url=http://127.0.0.1:1"],
    "audit": ["batchgpu", "audit", "--input=big.gz", "--output=big.gz"],
}


@pytest.mark.parametrize("command", READERS.values(), ids=READERS)
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(project, name, command):
    content, message = FILES[name]
    project.write("big.gz", content)
    capped(project, *command).expect(4, "big.gz", message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bomb(b"", b"# a comment " * 80 + b"\n", 2048), "larger than the limit"),
        (b"engine_args.a = " + b"[" * 10**5, "not valid TOML"),
        (b"engine_args" + b".a" * 900 + b" = 1", "nested more than 100"),
    ],
    ids=["size", "brackets", "dotted keys"],
)
def test_settings_past_a_limit_are_refused(project, content, message):
    project.write("big.toml", content)
    capped(project, "pytest", "--gpu-stage=1", "--gpu-config=big.toml").expect(4, message)


def test_a_huge_file_in_the_outputs_place_is_left_alone(project):
    project.write("in.jsonl", batch(1))
    with (project.path / "out").open("wb") as file:
        file.truncate(4 * CAP)
    options = ["--input=in.jsonl", "--output=out", "--url=http://127.0.0.1:1"]
    capped(project, "batchgpu", "run", *options).expect(4, "did not write this")
    assert (project.path / "out").stat().st_size == 4 * CAP


def test_endless_streams_fail_only_their_own_requests_in_a_stage(project, serve):
    rows = [
        {"body": row["body"] | {"max_completion_tokens": 64}, "answer": n + 2}
        for n, row in enumerate(batch(120))
    ]
    server = serve(endless_containing="has 1")
    project.configure(
        url=server.url, dataset=project.write("d.jsonl", rows), stage=stages((120, 120))
    )
    run = capped(project, "pytest", "--gpu-stage=1", "--gpu-out=run")
    run.expect(1, "31 x the response is over the limit of 1.13 MiB")
    assert run.report["stages"][0]["correct"] == 120 - 31


def test_endless_responses_fail_only_their_own_records_in_a_job(project, serve):
    project.write("in.jsonl", batch(120))
    options = ["--input=in.jsonl", "--output=out", f"--url={serve(endless_containing='has 1').url}"]
    capped(project, "batchgpu", "run", *options).expect(1, "89 done, 31 failed")
    errors = {row["error"]["message"] for row in read_jsonl(project.path / "out") if row["error"]}
    assert errors == {"HTTP 413: the response is over the limit of 30 MiB"}


@pytest.mark.parametrize(("nesting", "status"), [(90, 0), (120, 1)])
def test_a_job_saves_no_row_too_deep_for_the_audit(project, serve, nesting, status):
    files = [f"--input={project.write('in.jsonl', batch(2))}", "--output=out"]
    project.batchgpu("run", *files, f"--url={serve(nesting=nesting).url}").expect(status)
    assert "torn" not in project.batchgpu("audit", *files).expect(status).output
