"""Whole runs with made-up answers, gathered for and judged by the product's own code."""

import random
import zlib
from dataclasses import dataclass

from pytest_batchgpu import checks
from pytest_batchgpu.analysis.flaws import marks_of
from pytest_batchgpu.checks.conclusion import Bounds, bounds_in
from pytest_batchgpu.evidence.run import Stage
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step, Transcript
from pytest_batchgpu.evidence.summary import baseline_of
from pytest_batchgpu.plan.planner import make_plan
from pytest_batchgpu.plan.steps import STEPS
from pytest_batchgpu.routes.answer import Choice
from pytest_batchgpu.stages.gathering import Gatherer
from pytest_batchgpu.stages.recorder import Task
from pytest_batchgpu.workload.record import Record
from tests.evidence import make_run

ACCURACY = 0.8
REHEARSAL_S = 150
"""About what the other steps of stage 3 take on the simulated L4."""
WITH_GOLD = [checks.accuracy, checks.accuracy_drop, checks.truncation, checks.baseline]
BY_TEXT = [checks.answers, checks.fidelity, checks.truncation]


def seconds_a_record(batch_size):
    return 0.1 + 10 / batch_size


class InMemory(StageEvidence):
    def transcripts(self, outcomes=None):
        return list(outcomes)


class Verdicts:
    """Some records are a coin's toss, so that any two passes differ in ``flips`` of their verdicts.

    From the batch size ``harmed_from`` on, other records are wrong, which costs ``drop``.
    """

    gates = WITH_GOLD

    def __init__(self, rng, flips, drop=0, harmed_from=256):
        self.rng, self.harmed_from = rng, harmed_from
        kinds = [ACCURACY - flips, 2 * flips, 1 - ACCURACY - flips]
        self.chance = rng.choices([1, 0.5, 0], kinds, k=1319)
        self.harmed = [rng.random() < drop / ACCURACY for _ in self.chance]

    def __call__(self, record, batch_size):
        is_harmed = self.harmed[record] and batch_size >= self.harmed_from
        return {"correct": not is_harmed and self.rng.random() < self.chance[record], "text": ""}


class Texts:
    """Each answer is one of the record's two real wordings. At batch 256 some are faulty."""

    gates = BY_TEXT

    def __init__(self, rng, prompts, wordings, fault=None, share=0):
        self.rng, self.fault = rng, fault
        self.rows = rng.sample(list(zip(prompts, *wordings, strict=True)), len(prompts))
        self.faulty = set(rng.sample(range(500), round(500 * share)))
        self.faulty |= {n for n in range(500, len(prompts)) if rng.random() < share}

    def __call__(self, record, batch_size):
        prompt, *wordings = self.rows[record]
        text = self.rng.choice(wordings)
        if record in self.faulty and batch_size == 256:
            looping = text[:200] + " and so on" * 60
            text = looping if self.fault == "looping" else self.rows[record - 1][1]
        marks = marks_of({}, prompt, [Choice(text)])
        return {"correct": None, "text": text, "prompt": prompt, "marks": marks}


class Labels:
    """Two passes differ in ``flips`` of their labels. At batch 256, ``share`` are at random."""

    gates = BY_TEXT
    NAMES = ("billing", "login", "refund", "shipping")

    def __init__(self, rng, flips, share=0):
        self.rng, self.share = rng, share
        self.choices = [rng.sample(self.NAMES, 1 + (rng.random() < 2 * flips)) for _ in range(1319)]

    def __call__(self, record, batch_size):
        is_random = batch_size == 256 and self.rng.random() < self.share
        text = self.rng.choice(self.NAMES if is_random else self.choices[record])
        prompt = f"Ticket {record}"
        marks = marks_of({}, prompt, [Choice(text)])
        return {"correct": None, "text": text, "prompt": prompt, "marks": marks}


@dataclass
class Result:
    passed: bool
    bounds: Bounds
    gathered: float
    """The time spent on gathering, as a share of the rest."""
    verdicts: list


class Simulation:
    def __init__(self, model, *, records=1319, through=3, temperature=0, **settings):
        self.model, self.spent_s, self.gathering_s = model, 0, 0
        self.records = [Record(str(n), "", None) for n in range(records)]
        self.run = run = make_run(through=1, **settings)
        run.plan, run.through, run.stages = make_plan(run.settings, records, through), through, []
        run.questions = {stage.records: "hash" for stage in run.plan}
        run.has_gold = model.gates is WITH_GOLD
        run.fingerprint.sampling = {"temperature": temperature}

    def as_a_baseline(self):
        for planned in self.run.plan[: self.run.through]:
            self.run_the_ramp(planned)
        return baseline_of(self.run)

    def result(self, baseline=None):
        self.run.baseline = baseline
        gates = [gate for gate in self.model.gates if baseline or gate is not checks.baseline]
        for planned in self.run.plan[: self.run.through]:
            self.run_the_ramp(planned)
            before = self.spent_s
            self.deadline = 2 * before
            Gatherer(self.stage, self.records, self).gather(gates)
            self.gathering_s += self.spent_s - before
            verdicts = [gate(self.stage) for gate in gates]
            if any(verdict.failed for verdict in verdicts):
                break
        passed = not any(verdict.failed for verdict in verdicts)
        gathered = self.gathering_s / (self.spent_s - self.gathering_s)
        return Result(passed, bounds_in(verdicts), gathered, verdicts)

    def run_the_ramp(self, planned):
        self.run.stages.append(Stage(number=planned.number))
        self.stage = InMemory(self.run, planned.number)
        for step in planned.steps:
            tasks = list(map(Task, self.records[step.first : step.last]))
            self.send(STEPS[step.name], tasks, step.batch_size)
        self.spent_s += REHEARSAL_S * planned.rehearse * len(tasks) / 500

    def seconds_left(self):
        return self.deadline - self.spent_s

    def send(self, kind, tasks, batch_size):
        steps = self.stage.saved.steps
        if not any(step.kind is kind for step in steps):
            steps.append(Step(name=kind.name, batch_size=batch_size, ids=[]))
        [step] = [step for step in steps if step.kind is kind]
        where = {"stage": self.stage.number, "step": kind.name}
        usual = {"answer": "1", "latency_s": 1.0, "finish_reason": "stop"}
        for task in tasks:
            said = self.model(int(task.record.id), batch_size)
            size = {"text_hash": zlib.crc32(said["text"].encode())}
            size["output_chars"] = len(said["text"])
            step.ids.append(task.id)
            step.outcomes.append(
                Transcript(id=task.id, lap=task.lap, **where | usual | said | size)
            )
        seconds = len(tasks) * seconds_a_record(batch_size)
        step.elapsed_s, step.finished = step.elapsed_s + seconds, True
        self.spent_s += seconds

    def score(self, _step, _seconds):
        return False


def with_gold(seed, flips, drop=0, *, baseline=False, **plan):
    """The drop is at stage 3's batch size. With a ``baseline`` it is since then, at every size."""
    model = Verdicts(random.Random(seed), flips, drop, harmed_from=10**6)
    old = Simulation(model, **plan).as_a_baseline() if baseline else None
    simulation = Simulation(model, **plan)
    model.harmed_from = 0 if baseline else simulation.run.plan[2].batch_size
    return simulation.result(old)


def share_passed(trial, runs):
    return sum(trial(seed).passed for seed in range(runs)) / runs
