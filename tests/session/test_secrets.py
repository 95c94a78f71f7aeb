"""Keys and passwords are in nothing that a run prints or writes."""

import base64
import functools
import http.server
import signal
import sys
import threading

import pytest

from tests.support import pids_in, server_command, stages, wait_until

SECRET = "hunter2hunter2"


def everything(run):
    return run.output + "".join(file.read_text() for file in run.folder.iterdir())


def test_keys_are_used_and_never_written(project, serve):
    key = "sk-very-secret-key"
    server = serve(key=key, fail_every=9)  # Its error messages repeat the key.
    project.gate(url=server.url).expect(1, "BATCHGPU_API_KEY")
    run = project.gate("--junitxml=run/junit.xml", url=server.url, env={"VLLM_API_KEY": key})
    run.expect(1, "you sent Bearer ***")
    assert run.report["stages"][0]["correct"] == 18
    assert key not in everything(run)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", SECRET],
        [f"AWS_SECRET_ACCESS_KEY={SECRET}"],
        ["-H", f"Authorization: Bearer {SECRET}"],
        ["-H", f"x-api-key: {SECRET}"],
        ["--config", f'{{"api_key": "{SECRET}"}}'],
    ],
    ids=["flag", "variable", "bearer", "header", "JSON"],
)
def test_a_secret_in_a_command(project, words):
    run = project.gate(engine_command=[*server_command(), *words]).expect(0)
    assert "***" in (run.folder / "engine-1.log").read_text()  # The server prints its arguments.
    assert "hunter2" not in everything(run)


@pytest.mark.parametrize("login", [f"ada:{SECRET}", SECRET], ids=["password", "key as the user"])
def test_a_secret_in_a_url(project, serve, login):
    url = serve(fail_every=9).url.replace("//", f"//{login}@")
    run = project.gate(f"--gpu-url={url}").expect(1, "you sent Basic ***")
    assert "hunter2" not in everything(run)
    assert base64.b64encode(login.encode()).decode()[:12] not in everything(run)


def test_a_secret_in_a_query(project, serve):
    assert "hunter2" not in everything(
        project.gate(url=f"{serve().url}?subscription-key={SECRET}").expect(0)
    )


def test_a_password_in_the_url_of_the_data(project, serve):
    rows = [{"question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(64)]
    project.write("data.jsonl", rows)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project.path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        data = f"http://ada:{SECRET}@127.0.0.1:{store.server_port}/data.jsonl"
        run = project.gate(url=serve().url, dataset=data, window={"duration": "1h", "input": data})
        store.shutdown()
    assert "hunter2" not in everything(run.expect(0))


def test_a_secret_deep_in_the_engines_arguments(project):
    arguments = {"headers": {"Authorization": f"Bearer {SECRET}"}, "hub": {"token": SECRET * 2}}
    run = project.gate(model="m", engine_python="false", engine_args=arguments).expect(1)
    assert "hunter2" not in everything(run)


def test_a_secret_that_a_job_prints(project, serve):
    command = [
        sys.executable,
        "-c",
        "import sys; sys.exit(sys.argv)",
        "{input}",
        "{output}",
        "{url}",
        f"--token={SECRET}",
    ]
    run = project.gate(
        url=serve().url, stage=stages((8, 4), rehearse=True), job={"command": command}
    )
    assert "hunter2" not in everything(run.expect(1, "--token=***"))


def test_sigkill_leaves_no_secret_and_no_temporary_folder(project, tmp_path):
    pids, temp = project.path / "pids", tmp_path / "temp"
    temp.mkdir()
    command = server_command(pid_file=pids, start_delay=600, temp_bytes=10)
    project.configure(engine_command=[*command, "--api-key", SECRET])
    process = project.start("pytest", "--gpu-stage=1", "--gpu-out=run", env={"TMPDIR": str(temp)})
    wait_until(lambda: pids_in(pids) and list(temp.rglob("spill")))
    process.send_signal(signal.SIGKILL)
    run = project.finish(process)
    wait_until(lambda: not list(temp.iterdir()))
    assert "--api-key ***" in everything(run)
    assert "hunter2" not in everything(run)


def test_init_says_which_setting_lost_its_secret(project, serve):
    project.gate(url=serve().url.replace("//", f"//ada:{SECRET}@")).expect(0)
    project.batchgpu("init", "run").expect(0)
    assert (
        'Fill it in:\n# url = "http://***@127.0.0.1' in (project.path / "batchgpu.toml").read_text()
    )
