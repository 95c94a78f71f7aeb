"""The reports, as a browser and a Markdown renderer see them."""

import shutil
import xml.etree.ElementTree as ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests.support import server_command, stages

HOSTILE = (
    "</script><img src=x onerror=alert(1)> ```\n# [a](http://a.test) | \x1b[2J\n::error::x ]]>"
)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails on any console error, dialog or request."""
    events = []

    def open_report(run, **options):
        page, url = browser.new_page(offline=True, **options), (run.folder / "report.html").as_uri()
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("request", lambda request: request.url == url or events.append(request.url))
        page.on("pageerror", events.append)
        page.on("dialog", events.append)
        page.goto(url)
        return page

    yield open_report
    assert events == []


def test_a_full_report_draws_every_chart_and_shows_exact_values(project, nvml, visit):
    nvml.install(util=80)
    settings = {
        "engine_command": server_command(wrong_share=0.25),
        "stage": stages((20, 4), (40, 16), rehearse=True),
        "gates": {"max_throughput_drop": 1, "max_latency_rise": 1000},
        "job": {"schedules": 1},
    }
    project.gate(out="old", baseline="", **settings).expect(0)
    window = {"duration": "1h", "records": 1000, "price_per_hour": 2}
    run = project.gate("--gpu-reuse", baseline="old", window=window, **settings).expect(0)

    page = visit(run)
    assert page.locator("h1").inner_text() == "PASS"
    shown = page.locator("header .bounds strong").all_inner_texts()
    assert [text in run.report["reason"] for text in shown] == [True, True]
    assert {
        "Against batch size",
        "Over time",
        "Reuse or reload",
        "Stop and resume",
        "The window",
        "Against the baseline",
    } <= set(page.locator("h2").all_inner_texts())
    assert page.locator("figure").count() == page.locator("figure .plot-container").count() == 14
    page.locator("#batch-1 .point").nth(1).hover(force=True)
    page.locator("#batch-1 .hoverlayer .legend").wait_for()
    assert (
        f"{run.report['stages'][1]['correct'] / 40:.1%}"
        in page.locator("#batch-1 .hoverlayer").text_content()
    )

    phone = visit(run, viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 375
    assert phone.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"


def test_a_run_whose_engine_never_started_has_a_report(project, visit):
    page = visit(project.gate(engine_command=["false", "{port}"]).expect(1))
    assert "did not start" in page.locator("header").inner_text()


def test_text_from_models_and_users_stays_text_everywhere(project, serve, visit):
    rows = [
        {"id": f"<b>{n}</b>", "question": f"{n} {HOSTILE}", "answer": n} for n in range(100, 130)
    ]
    project.write("<i>.jsonl", [row | {"answer": f"I heard {row['question']}"} for row in rows])
    summary = project.write("step-summary.md", "earlier\n")
    run = project.gate(
        "--junitxml=junit.xml",
        url=serve(mix_above=8, models=[HOSTILE]).url,
        dataset="<i>.jsonl",
        scorer="exact",
        stage=stages((30, 4), (30, 16)),
        env={"GITHUB_STEP_SUMMARY": str(summary)},
    ).expect(1, "became wrong")

    assert "\x1b" not in run.output
    assert not any(line.lstrip().startswith("::") for line in run.output.splitlines())
    assert "<b>" in ElementTree.parse(project.path / "junit.xml").find(".//failure").text
    markdown = (run.folder / "summary.md").read_text()
    assert summary.read_text() == f"earlier\n{markdown}"
    rendered = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not any(tag in rendered for tag in ("<img", "<a ", "<b>", "<i>", "<h1", "</script"))
    page = visit(run)
    assert page.locator("main img, main b, main a, header img, header i").count() == 0
    assert "<img src=x" in page.locator(".change pre").first.inner_text()
