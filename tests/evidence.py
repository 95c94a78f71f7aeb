"""Made-up evidence, for judging without an engine."""

from collections import Counter
from datetime import UTC, datetime

from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.fingerprint import Fingerprint
from pytest_batchgpu.evidence.run import EVIDENCE_VERSION, FORMAT, Run, Stage
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step, Transcript
from pytest_batchgpu.plan.planner import make_plan
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.settings.validate import validate

JUDGE = Judge(Limits(), level=1e-4)


def outcome(position, **fields):
    usual = {
        "correct": True,
        "latency_s": 1.0,
        "answer": "1",
        "finish_reason": "stop",
        "output_chars": 100,
        "prompt_chars": 100,
    }
    return Outcome(stage=0, step="", id=str(position), **usual | fields)


def answers(texts, prompt=""):
    """``prompt`` may have a place for the record's number."""
    where = {"stage": 1, "step": "main", "correct": None}
    return Answers.of_transcripts(
        Transcript(id=str(n), text=text, prompt=prompt.format(n), **where)
        for n, text in enumerate(texts)
    )


def finished_step(name, batch_size, outcomes):
    return Step(
        name=name,
        batch_size=batch_size,
        ids=[each.id for each in outcomes],
        outcomes=outcomes,
        finished=True,
        elapsed_s=len(outcomes) / batch_size,
        peak_in_flight=batch_size,
    )


def make_run(fields=lambda step, position: {}, *, through=None, **settings):
    """``fields`` gives each outcome's differences from a right answer that took a second."""
    settings = validate(settings)
    through = through or len(settings.stage)
    plan = make_plan(settings, 10**9, through)
    run = Run(
        format=FORMAT,
        evidence_version=EVIDENCE_VERSION,
        name="made up",
        began=datetime(2027, 1, 4, 12, tzinfo=UTC),
        settings=settings,
        plan=plan,
        through=through,
        has_gold=True,
        questions={stage.records: "hash" for stage in plan},
        fingerprint=Fingerprint(hardware="a GPU"),
        failure=None,
    )
    for planned in plan[:through]:
        run.stages.append(Stage(number=planned.number))
        for step in planned.steps:
            outcomes = [outcome(n, **fields(step, n)) for n in range(step.first, step.last)]
            run.stages[-1].steps.append(finished_step(step.name, step.batch_size, outcomes))
    return run


def add_step(stage, name, positions, fields=lambda position: {}, *, batch_size=None):
    """Add a finished step. ``fields`` is given each outcome's place in the step."""
    size = batch_size or stage.main.batch_size
    laps, outcomes = Counter(), []
    for place, position in enumerate(positions):
        lap = laps[position]
        laps[position] += 1
        times = {"started_s": place // size, "ended_s": place // size + 1}
        id_ = f"{position}#{lap}" if lap else position
        outcomes.append(outcome(id_, lap=lap, **times | fields(place)))
    stage.saved.steps.append(finished_step(name, size, outcomes))
    return stage


def last_stage(*arguments, **settings):
    run = make_run(*arguments, **settings)
    return StageEvidence(run, run.through)
