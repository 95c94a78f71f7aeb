"""The manual names everything, and its examples run."""

import re
import shutil
import subprocess
import sys

import pytest

import pytest_batchgpu
from pytest_batchgpu import checks
from pytest_batchgpu.checks.table import built_in_gates
from pytest_batchgpu.cli import parser
from pytest_batchgpu.plan.steps import STEPS
from pytest_batchgpu.settings.validate import all_keys
from tests.night.batches import batch
from tests.support import ROOT, server_command

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"


def test_every_setting_is_documented_and_no_other():
    text, keys = (DOCS / "settings.md").read_text(), set(all_keys())
    named = {
        key
        for row in re.findall(r"^\| (`[a-z_.0-9`, ]+`) \|", text, re.M)
        for key in re.findall("`(.+?)`", row)
    }
    assert named == keys


def test_every_gate_has_a_check_a_suite_and_a_rule():
    suites = "".join(file.read_text() for file in (ROOT / "suites").glob("test_*.py"))
    assert set(built_in_gates()) == set(re.findall(r"def test_(\w+)", suites))
    assert [
        name for name in built_in_gates() if f"**`{name}`**" not in (DOCS / "gates.md").read_text()
    ] == []


def test_every_step_is_documented_with_the_gates_that_leave_it_out():
    rows = re.findall(r"^\| (`.+?`) \|.*\|(.*)\|$", (DOCS / "gates.md").read_text(), re.M)
    for name, kind in STEPS.items():
        [left_out_by] = [gates for names, gates in rows if f"`{name}`" in names.split(", ")][:1]
        unjudged = {gate for gate, why in kind.opts_out.items() if "same test" not in why}
        assert set(re.findall("`(.+?)`", left_out_by)) == unjudged


def test_every_exported_name_is_in_the_reference():
    names = {*pytest_batchgpu._HOMES, *checks.__all__} - set(built_in_gates())
    text = (DOCS / "api.md").read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []


@pytest.mark.parametrize("command", ["run", "status", "audit", "report", "compare", "tune", "init"])
def test_every_option_of_the_command_is_documented(command, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args([command, "--help"])
    section = (DOCS / "command.md").read_text().split(f"## batchgpu {command}")[1].split("\n## ")[0]
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert [option for option in options if option not in section] == []


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *DOCS.glob("*.md")], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_example_tests_pass(project):
    shutil.copytree(EXAMPLES, project.path, dirs_exist_ok=True)
    project.configure(engine_command=server_command())
    project.pytest("test_fixtures.py").expect(0, "3 passed")
    run = project.pytest("--gpu-stage=2", "--gpu-out=run", "test_own_gate.py").expect(0)
    assert [gate["verdict"] for gate in run.report["gates"][-3:]] == ["pass"] * 3
    project.configure(engine_command=server_command(terse_above=8))
    run = project.pytest("--gpu-stage=2", "--gpu-out=run", "test_own_gate.py")
    assert ("the_working_is_still_shown", 2) in run.expect(1, "The share with working fell").failed


def test_the_nightly_example_passes(project, serve):
    shutil.copytree(EXAMPLES, project.path, dirs_exist_ok=True)
    rows = [{"question": f"Ada has {n} pens and buys 2", "answer": n + 2} for n in range(500)]
    project.write("labelled-sample.jsonl", rows)
    project.write("last-night.jsonl", batch(600))
    server = serve(models=["Qwen/Qwen2.5-7B-Instruct"], delay=0.15)
    shorter = ["--gpu-set=stage.3.soak=1s", "--gpu-set=job.schedules=1", "--gpu-set=job.records=64"]
    options = ["--gpu-stage=3", "--gpu-config=nightly.toml", f"--gpu-url={server.url}", *shorter]
    path = f"{sys.prefix}/bin:{project.env['PATH']}"
    project.pytest(*options, env={"PATH": path}).expect(0, "Cost per batch, spot")


def test_the_tickets_example_passes_and_says_when_a_job_wanted_rows(project, serve):
    shutil.copytree(EXAMPLES, project.path, dirs_exist_ok=True)
    rows = "".join(f"T{n};I was charged {n} times.;billing\n" for n in range(64))
    project.write("tickets.csv", f"Ticket ID;Ticket Text;Team\n{rows}".encode("utf-8-sig"))
    server = serve(answer="billing")
    options = [
        "--gpu-stage=2",
        "--gpu-config=tickets.toml",
        f"--gpu-url={server.url}",
        "--gpu-out=run",
    ]
    env = {"PATH": f"{sys.prefix}/bin:{project.env['PATH']}"}
    run = project.pytest(*options, "--gpu-set=job.schedules=3", env=env).expect(0)
    assert run.report["resume"]["2"]["trials"][0]["answers_matched"] == 64
    assert "I was charged" in server.stats["requests"][0]["messages"][0]["content"]
    as_batch = "--gpu-set=job.command=python tickets.py {input} {output} {url}"
    project.pytest(*options, as_batch, env=env).expect(1, "KeyError", "give the job {rows}")


def test_the_github_recipe_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed.")
    checked = subprocess.run(
        ["actionlint", EXAMPLES / "github-actions.yml"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
