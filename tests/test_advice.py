"""A refusal's advice names an option of the command that printed it, and works when followed."""

import re

import pytest

from tests.night.batches import batch, sums

ONE_STAGE = ["--gpu-stage=1", "--gpu-set=stage.1.records=4", "--gpu-set=stage.1.batch_size=2"]
COMMANDS = {
    "init": ["init", "d.jsonl", "--url={url}"],
    "run": ["run", "--input=d.jsonl", "--output=out.csv", "--url={url}"],
    "pytest": [*ONE_STAGE, "--gpu-dataset=d.jsonl", "--gpu-url={url}"],
}
BODIES = [{"body text": row["question"]} for row in sums(4)]


@pytest.mark.parametrize(
    ("command", "rows", "models", "advice", "value"),
    [
        ("init", sums(4), ["a", "b"], r"Choose one with (--model)", "b"),
        ("run", sums(4), ["a", "b"], r"Choose one with (--model)", "b"),
        ("run", batch(4), ["a", "b"], r"Choose one with (--model)", "b"),
        ("pytest", sums(4), ["a", "b"], r"Choose one with (--gpu-model)", "b"),
        ("run", sums(4), [], r"or pass (--model)", "b"),
        ("run", BODIES, ["a"], r"right one in (data.prompt_field)", "body text"),
        ("pytest", BODIES, ["a"], r"right one in (data.prompt_field)", "body text"),
        ("run", [row | {"error": ""} for row in sums(4)], ["a"], r"Set (output_prefix)", "second_"),
        (
            "pytest",
            [row | {"answer": "B"} for row in sums(4)],
            ["a"],
            r'(scorer) = "choice"',
            "choice",
        ),
    ],
)
def test_following_it(project, serve, command, rows, models, advice, value):
    project.write("d.jsonl", rows)
    url = serve(models=models, delay=0, answer="B").url
    start = project.pytest if command == "pytest" else project.batchgpu
    arguments = [word.format(url=url) for word in COMMANDS[command]]
    refused = start(*arguments)
    assert refused.status in (1, 4), refused
    [name] = set(re.findall(advice, refused.output))
    setting = "--gpu-set=" if command == "pytest" else "--set="
    start(*arguments, f"{'' if name.startswith('--') else setting}{name}={value}").expect(0)


def test_a_command_without_the_option_is_told_the_setting(project):
    project.write("b.toml", 'engine = "openai"')
    project.batchgpu("tune", "--config=b.toml", "--out=tuned").expect(4, "Pass --set url=")
