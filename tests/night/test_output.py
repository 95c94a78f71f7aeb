"""A job replaces only what it wrote itself, and finds out at its start whether it can write."""

import pytest

from tests.fakes.scripted import chat
from tests.night.batches import sums


@pytest.fixture(autouse=True)
def rows(project):
    project.write("in.jsonl", sums(4))


@pytest.mark.parametrize("hash_was_kept", [True, False], ids=["this version's", "an earlier one's"])
def test_a_table_that_was_edited_is_left_alone(project, scripted, run, hash_was_kept):
    server = scripted()
    run(server, "--output=out.csv").expect(0)
    table = project.path / "out.csv"
    table.write_bytes(edited := table.read_bytes().replace(b"About", b"Corrected", 1))
    if not hash_was_kept:
        (project.path / "out.csv.written").unlink()
    project.write("in.jsonl", sums(6))
    run(server, "--output=out.csv").expect(4, "was edited since", "Move it away")
    assert (table.read_bytes(), len(server.prompts)) == (edited, 4)

    table.rename(project.path / "mine.csv")
    run(server, "--output=out.csv").expect(0, "6 done")
    assert len(server.prompts) == 6


@pytest.mark.parametrize("name", ["out.csv.gz", "out.parquet", "out.jsonl"])
def test_a_table_whose_hash_was_not_kept_is_known_by_its_rows(project, scripted, run, name):
    failing = scripted(lambda prompt, _: (400, "no") if "has 2 " in prompt else chat())
    run(failing, f"--output={name}").expect(1)
    (project.path / f"{name}.written").unlink()
    project.write("in.jsonl", sums(6))
    run(scripted(), f"--output={name}", "--retry-failed").expect(0, "6 done")


def test_a_file_that_appears_during_the_night_is_left_alone(project, scripted, run):
    def reply(_prompt, _number):
        project.write("out.csv", "my,data\n")
        return chat()

    run(scripted(reply), "--output=out.csv").expect(3, "did not write out.csv", "4 done")
    run(scripted(), "--output=out.csv").expect(4, "did not write out.csv")
    assert (project.path / "out.csv").read_text() == "my,data\n"


def test_an_output_that_cannot_be_written_is_refused_before_any_request(project, scripted, run):
    server = scripted()
    run(server, "--output=in.jsonl/out.csv", "--state=state").expect(4, "Cannot write to in.jsonl/")
    assert server.prompts == []
    run(server, "--output=new/out.csv", "--state=state").expect(0)


def test_an_output_inside_the_input_would_become_rows(project, scripted, run):
    project.write("rows/a.jsonl", sums(2))
    run(scripted(), "--input=rows", "--output=rows/out.csv").expect(4, "is inside the input")
    for _ in range(2):
        run(scripted(), "--input=rows", "--output=rows/_answers/out.csv").expect(0, "2 done")
