"""Scoring of real tasks, end to end."""

import json

from tests.support import stages

PLAN = stages((30, 4))


def test_two_of_three_fields_right(project, serve):
    gold = {"name": "Ada", "home": {"city": "Oslo", "zip": "0150"}}
    url = serve(answer=json.dumps(gold | {"home": {"city": "Oslo"}})).url
    rows = [{"question": f"Letter {n}", "answer": gold} for n in range(30)]
    settings = {"url": url, "dataset": project.write("d.jsonl", rows), "scorer": "json"}
    run = project.gate(stage=PLAN, **settings)
    run.expect(1, "0.0% in home.zip, 100.0% in home.city", "field home.zip")
    assert {"kind": "field", "name": "name", "records": 30, "correct": 30} in (
        run.report["stages"][0]["accuracy_by"]
    )
    project.batchgpu("report", "run", "--set=gates.min_field_accuracy.name=90%").expect(0)
    again = project.batchgpu("report", "run", "--set=gates.min_field_accuracy=90%")
    again.expect(1, "Accuracy in the field home.zip is 0.0%")


def test_classes_are_listed_as_text_in_every_report(project, serve):
    rows = [{"question": f"Ticket {n}", "answer": "ok" if n % 3 else "<b>|x"} for n in range(30)]
    dataset = project.write("d.jsonl", rows)
    run = project.gate(url=serve(answer="ok").url, dataset=dataset, scorer="exact", stage=PLAN)
    assert "class <b>|x 10 0.0%" in " ".join(run.expect(0).output.split())
    assert "class &lt;b&gt;|x" in (run.folder / "report.html").read_text()
    assert "class &#60;b&#62;&#124;x" in (run.folder / "summary.md").read_text()


def test_mathematics_is_asked_for_in_a_box_and_scored_by_its_value(project, serve):
    rows = [{"problem": f"Area {n}?", "answer": "9\\pi" if n % 2 else "3\\pi"} for n in range(30)]
    url, dataset = serve(answer="So $\\boxed{3^2 \\pi}$.").url, project.write("d.jsonl", rows)
    run = project.gate(url=url, dataset=dataset, scorer="math", stage=PLAN).expect(0)
    assert run.report["stages"][0]["correct"] == 15
    assert run.records[0]["prompt"].endswith("\\boxed{}.")


def test_a_baseline_from_the_first_numeric_rules_is_compared_by_them(project, serve):
    """Those rules read 8 here, so they saw no right answer."""
    url = serve(answer="40 - 4 = 36.\nThe answer is that 8 tickets cost 36.").url
    rows = [{"question": f"Tickets {n}?", "answer": 36} for n in range(30)]
    dataset = project.write("d.jsonl", rows)
    run = project.gate(url=url, dataset=dataset, stage=PLAN).expect(0)
    old = json.loads((run.folder / "baseline.json").read_text())
    old["fingerprint"]["scorer"] = "numeric v1"
    assert old["stages"][0]["good"] == "1" * 30
    old["stages"][0]["good"] = "0" * 30
    project.write("old.json", json.dumps(old))
    project.batchgpu("compare", "run", "old.json").expect(0)

    old["stages"][0]["good"] = "1" * 30  # Then the better rules must not hide the drop.
    project.write("old.json", json.dumps(old))
    project.batchgpu("compare", "old.json", "run").expect(1, "the older one's rules")
    again = project.gate(url=url, dataset=dataset, stage=PLAN, baseline="old.json", out="again")
    again.expect(1, "Accuracy fell from 100.0% to 0.0%", "the older one's rules")
    project.batchgpu("compare", "old.json", "run/baseline.json").expect(0, "had another scorer")
