"""Real llama.cpp and Ollama, from PATH. ``tox -e servers`` runs all of these."""

import contextlib
import csv
import json
import os
import shlex
import shutil
import socket
import subprocess
import urllib.request

import pytest

from tests.support import MODEL, read_jsonl, stages, wait_until

pytestmark = pytest.mark.model
in_depth = pytest.mark.servers
CONTEXT = 512
SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": ["billing", "shipping"]}},
    "required": ["team"],
    "additionalProperties": False,
}
CHATML = """{{range .Messages}}<|im_start|>{{.Role}}
{{.Content}}<|im_end|>
{{end}}<|im_start|>assistant
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    from tests.real.gguf_file import write_gguf

    file = tmp_path_factory.mktemp("weights") / "smol.gguf"
    write_gguf(MODEL, file)
    return file


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH. conda-forge has it.")


@contextlib.contextmanager
def serving(command, address, env=None):
    def is_up():
        assert server.poll() is None, f"{command[0]} ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/v1/models"):
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, **quiet) as server:
        try:
            wait_until(is_up)
            yield f"http://{address}"
        finally:
            server.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def llama_cpp(request):
    program = installed("llama-server")
    port = free_port()
    flags = f"--alias smol --host 127.0.0.1 --port {port} --metrics -t 1 -np 4 -c {4 * CONTEXT}"
    command = [program, "-m", request.getfixturevalue("weights"), *flags.split()]
    with serving(command, f"127.0.0.1:{port}") as url:
        yield url


@pytest.fixture(scope="module")
def ollama(request):
    program = installed("ollama")
    weights = request.getfixturevalue("weights")
    address = f"127.0.0.1:{free_port()}"
    own = {"HOST": address, "NO_CLOUD": 1, "NUM_PARALLEL": 4, "CONTEXT_LENGTH": CONTEXT}
    env = os.environ | {f"OLLAMA_{name}": str(value) for name, value in own.items()}
    env["HOME"] = str(weights.parent)
    recipe = weights.with_name("Modelfile")
    recipe.write_text(f'FROM {weights}\nTEMPLATE """{CHATML}"""\nPARAMETER num_thread 1\n')
    with serving([program, "serve"], address, env) as url:
        create = [program, "create", "smol", "-f", recipe]
        subprocess.run(create, env=env, check=True, capture_output=True)
        yield url


@pytest.fixture
def url(request):
    return request.getfixturevalue(request.param)


def line(id_, *turns, path="/v1/chat/completions", **fields):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return {
        "custom_id": id_,
        "url": path,
        "body": ({"messages": messages} if turns else {}) | fields,
    }


@pytest.mark.parametrize(
    "url", ["llama_cpp", pytest.param("ollama", marks=in_depth)], indirect=True
)
def test_three_commands_lead_from_a_csv_to_a_verified_table(project, url):
    rows = "".join(f"T{n},I was charged twice for my order {n}.,billing\n" for n in range(12))
    project.write("tickets.csv", f"Ticket ID,Body,Team\n{rows}")
    project.write("ticket.json", json.dumps(SCHEMA))
    shorter = ["--set=job.schedules=1", "--set=long_inputs.time_budget=2s"]
    init = project.batchgpu("init", "tickets.csv", "--schema=ticket.json", f"--url={url}", *shorter)
    *_, night, _, rehearsal = map(shlex.split, init.expect(0, '"team"').output.splitlines()[-3:])
    run = project.pytest(*rehearsal[1:], out="rehearsal").expect(0)
    assert run.report["fingerprint"]["engine_version"]
    assert json.loads((run.folder / "run.json").read_text())["context_limit"] == CONTEXT
    project.batchgpu(*night[1:]).expect(0, "12 done")
    with (project.path / "tickets.answers.csv").open(newline="") as table:
        teams = [row["model_team"] for row in csv.DictReader(table)]
    assert [team in ("billing", "shipping") for team in teams] == [True] * 12


@in_depth
def test_the_prompts_that_llama_cpp_keeps_are_not_taken_for_a_gateways_cache(project, llama_cpp):
    rows = [{"text": f"Report {n}. {'The pump is leaking again. ' * 50}"} for n in range(16)]
    settings = {"max_tokens": 1, "gates": {"max_truncated": 1}, "stage": stages((16, 2), (16, 4))}
    run = project.gate(url=llama_cpp, dataset=project.write("d.jsonl", rows), **settings).expect(0)
    assert run.gate("origin", 2)["observed"] == 0


@in_depth
@pytest.mark.parametrize("url", ["llama_cpp", "ollama"], indirect=True)
def test_a_prompt_or_an_answer_that_was_cut_is_not_delivered_as_whole(project, url):
    story = "Tell me a long story."
    lines = [
        line("fits", "word " * 400, "Yes.", story, max_tokens=4),
        # Without its first turn it fits, and has too many tokens left for the count to show that.
        line("drops a turn", "word " * 80, "Yes.", "word " * 440, max_tokens=4),
        line("too long", "word " * 560, max_tokens=4),
        line("other limit", story, max_completion_tokens=4),
        line("response", path="/v1/responses", input=story, max_output_tokens=16, temperature=0),
    ]
    project.write("in.jsonl", lines)
    project.batchgpu("run", "--input=in.jsonl", "--output=out.jsonl", f"--url={url}").expect(1)
    rows = {row["custom_id"]: row for row in read_jsonl(project.path / "out.jsonl")}
    failed = {id_ for id_, row in rows.items() if row["response"]["status_code"] != 200}
    assert failed == {"drops a turn", "too long", "response"}
    assert rows["other limit"]["response"]["body"]["usage"]["completion_tokens"] == 4
