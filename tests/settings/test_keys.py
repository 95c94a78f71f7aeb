"""Which key goes to which server, and that no part of one is left in a shortened message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_batchgpu.settings.schema import Prompt, Settings
from pytest_batchgpu.settings.secrets import Redactor, api_key
from pytest_batchgpu.text import one_line
from tests.fakes.scripted import chat
from tests.night.batches import sums

KEY = "sk-Zq81/vXw+03mTn5Lr7Ke92Jd46Hc08Gb13Fa57"


@pytest.mark.parametrize(
    ("url", "named", "sent"),
    [
        ("https://api.openai.com/v1", None, "openai"),
        ("https://eu.api.openai.com/v1", None, "openai"),
        ("https://gateway.example:443/other", None, "openai"),
        ("http://127.0.0.1:8000", "OPENAI_API_KEY", "openai"),
        ("http://127.0.0.1:8000", None, "vllm"),
        ("http://api.openai.com/v1", None, "vllm"),
        ("https://api.openai.com.example/v1", None, "vllm"),
        ("https://gateway.example:8443/v1", None, "vllm"),
        (None, None, "vllm"),
    ],
)
def test_openais_key_goes_only_where_it_was_meant_to(monkeypatch, url, named, sent):
    monkeypatch.delenv("BATCHGPU_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    assert api_key(Settings(api_key_env=named), url) == sent


def test_a_401_says_how_to_send_the_key_and_that_works(project, scripted):
    project.write("in.jsonl", sums(2))
    server = scripted(lambda *_: chat() if f"Bearer {KEY}" in server.keys else (401, "who?"))
    job = ["run", "--input=in.jsonl", "--output=out.csv", f"--url={server.url}"]
    project.env["OPENAI_API_KEY"] = KEY
    project.batchgpu(*job).expect(3, "HTTP 401", "api_key_env", "OPENAI_BASE_URL")
    assert server.keys == {None}
    project.batchgpu(*job, "--set=api_key_env=OPENAI_API_KEY").expect(0)


@given(st.integers(0, 450), st.sampled_from(["x", " ", "x "]), st.sampled_from([60, 200, 400]))
def test_a_key_is_hidden_wherever_a_message_is_cut(before, filler, limit):
    redact = Redactor(Settings(engine_args={"api_key": KEY}))
    assert KEY[:4] not in redact(one_line(f"{filler * before}{KEY} and more", limit))


def test_no_file_of_a_job_holds_a_key_that_an_error_repeats(project, scripted):
    project.write("in.jsonl", sums(4))
    message = f"{'Refused. ' * 42}{KEY}, said the gateway"
    server = scripted(lambda prompt, _: (400, message) if "has 2 " in prompt else chat())
    job = ["run", "--input=in.jsonl", "--output=out.csv", f"--url={server.url}"]
    printed = project.batchgpu(*job, env={"BATCHGPU_API_KEY": KEY}).expect(1).output
    saved = "".join(file.read_text() for file in project.path.iterdir())
    assert ("Zq81" in printed + saved, "Refused. ***" in saved) == (False, True)


def test_a_password_in_the_url_of_the_examples_is_hidden():
    settings = Settings(prompt=Prompt(examples=f"https://me:{KEY[:7]}@files.example/a.jsonl"))
    redact = Redactor(settings)
    assert redact.settings(settings).prompt.examples == "https://***@files.example/a.jsonl"
    assert redact(f"It was {KEY[:7]}.") == "It was ***."
