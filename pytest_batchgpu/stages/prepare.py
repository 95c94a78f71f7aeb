"""Everything that can be read and checked before an engine starts."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from pytest_batchgpu.checks.table import refuse_unchecked_limits
from pytest_batchgpu.crash.harness import check_job
from pytest_batchgpu.engines.abilities import Abilities
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.baseline import (
    Baseline,
    refuse_if_it_stopped_early,
    refuse_unless_comparable,
)
from pytest_batchgpu.evidence.lengths import Lengths
from pytest_batchgpu.evidence.probe import shortened
from pytest_batchgpu.evidence.reader import read_baseline, read_probe
from pytest_batchgpu.evidence.run import EVIDENCE_VERSION, FORMAT, Run
from pytest_batchgpu.evidence.tuning import Tuning
from pytest_batchgpu.machine.nvml import GpuInfo
from pytest_batchgpu.machine.own_process import allow_connections
from pytest_batchgpu.plan.planner import make_plan
from pytest_batchgpu.plan.stages import Plan
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor, api_key
from pytest_batchgpu.stages.extensions import share_the_budget
from pytest_batchgpu.stages.fingerprint import fingerprint, questions_hash
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.real_input import RealInput, read_real_input
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload, load_workload


def prepare(
    settings: Settings, through: int, machine: GpuInfo, *, demo: bool, tuning: Tuning | None = None
) -> tuple[Run, Workload]:
    check_job(settings.job)
    for url in settings.urls or [""]:
        api_key(settings, url)
    workload = load_workload(settings)
    _check_requests(settings, workload.prompter, workload.records)
    plan = _plan(settings, workload, through, tuning)
    allow_connections(max(stage.batch_size for stage in plan[:through]))
    public = Redactor(settings).settings(settings)
    run = Run(
        format=FORMAT,
        evidence_version=EVIDENCE_VERSION,
        name="this run",
        began=datetime.now(UTC),
        settings=public,
        plan=plan,
        through=through,
        demo=demo,
        has_gold=workload.has_gold,
        questions=_questions(plan, workload),
        tuning=tuning,
        template=workload.prompter.template.text,
        fingerprint=fingerprint(public, workload, machine),
    )
    refuse_unchecked_limits(run)
    share_the_budget(run)
    if settings.window and settings.window.input:
        began = time.monotonic()
        real = attach_real_input(run, settings, workload.prompter)
        run.reading_s = (time.monotonic() - began) / len(real.lengths)
        _check_requests(settings, workload.prompter, real.sample)
        notes = list(dict.fromkeys([*workload.notes, *real.notes]))
        workload = replace(workload, real_input=real, notes=notes)
    if settings.baseline:
        attach_baseline(run, Path(settings.baseline))
    if tuning and tuning.reference:
        run.baseline_probe = read_probe(read_baseline(Path(tuning.reference)))
    return run, workload


def plan_again(run: Run, settings: Settings, workload: Workload) -> None:
    """Give a run other batch sizes, before its first step."""
    run.settings = settings
    run.plan = _plan(settings, workload, run.through, run.tuning)
    run.questions = _questions(run.plan, workload)


def _plan(settings: Settings, workload: Workload, through: int, tuning: Tuning | None) -> Plan:
    if tuning is None:
        return make_plan(settings, len(workload), through)
    return make_plan(
        settings, len(workload), through, paced=tuning.soaks, bridges=not tuning.screens
    )


def _questions(plan: Plan, workload: Workload) -> dict[int, str]:
    return {stage.records: questions_hash(workload.records[: stage.records]) for stage in plan}


def _check_requests(settings: Settings, prompter: Prompter, records: Sequence[Record]) -> None:
    abilities = Abilities(settings)
    for record in records:
        body = prompter.body(record)
        abilities.check(route_of(body).path, body, record.where or settings.dataset)


def attach_real_input(run: Run, settings: Settings, prompter: Prompter) -> RealInput:
    assert settings.window, "only a window has a real input"
    real = read_real_input(str(settings.window.input), settings, prompter)
    run.real_input = Lengths.of(real.lengths, max(stage.batch_size for stage in run.plan))
    return real


def _texts_of(baseline: Baseline) -> dict[str, str]:
    """A record's answer is that of the first stage which has it, at the smallest batch size."""
    texts: dict[str, str] = {}
    for stage in reversed(baseline.stages):
        answers = Answers.of_baseline(baseline, stage)
        texts |= {
            each.id: shortened(each.text) for each in answers.read([*answers.outcomes.values()])
        }
    return texts


def attach_baseline(run: Run, path: Path) -> None:
    run.baseline = read_baseline(path)
    if (probe := read_probe(run.baseline)) != run.baseline_probe:
        run.baseline_probe = probe
        run.probe_margins = {}
    run.baseline_texts = _texts_of(run.baseline)
    shapes = [(s.records, s.batch_size, run.questions[s.records]) for s in run.plan[: run.through]]
    refuse_unless_comparable(run.baseline, shapes, run.name)
    refuse_if_it_stopped_early(run.baseline, run.through)
