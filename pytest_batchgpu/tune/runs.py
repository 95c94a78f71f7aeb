"""Runs each entrant as an ordinary ``pytest --gpu-stage``, unless its folder has that run."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_batchgpu import checks
from pytest_batchgpu.checks.conclusion import judge_again
from pytest_batchgpu.errors import EngineError, InputError, OutOfTime
from pytest_batchgpu.evidence.reader import read_run, read_session
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import StageEvidence, answered_stages
from pytest_batchgpu.evidence.tuning import Pace, Tuning
from pytest_batchgpu.files.durable import write_atomically
from pytest_batchgpu.machine.child import Child, SpawnOptions
from pytest_batchgpu.plan.steps import SOAK
from pytest_batchgpu.report.document import Report, build_report
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.writing import as_toml
from pytest_batchgpu.tune.setup import Entrant, Setup, for_a_search, for_screening
from pytest_batchgpu.tune.sweep import pace_of
from pytest_batchgpu.workload.workload import digest


@dataclass(frozen=True)
class CandidateRun:
    folder: Path
    run: Run
    tuning: Tuning
    report: Report

    @property
    def last_stage(self) -> StageEvidence | None:
        stages = answered_stages(self.run, self.folder)
        return stages[-1] if stages else None

    @property
    def pace(self) -> Pace | None:
        """At the run's batch size: from the soak, or else from the sweep."""
        stage = StageEvidence(self.run, self.run.through)
        for step in stage.saved.steps:
            if step.kind is SOAK and step.finished:
                return pace_of(step, self.run.settings)
        return self.tuning.best if self.tuning.reference else next(iter(self.tuning.paces), None)

    @property
    def seconds(self) -> float:
        return max(0.0, (self.folder / "run.json").stat().st_mtime - self.run.began.timestamp())


class Runs:
    """Gives each entrant's run, from a child pytest or from its folder.

    A run saves a key, which hashes all that it depends on. So a search that is started again keeps
    each finished run whose key is the same.
    """

    def __init__(self, setup: Setup, out: Path, say: Callable[[str], None]) -> None:
        self._setup = setup
        self._out = out
        self._say = say
        self._deadline = time.monotonic() + (setup.given.time_budget or float("inf"))

    def of(
        self,
        entrant: Entrant,
        reference: CandidateRun | None,
        *,
        reserve_s: float = 0,
        again: bool = False,
    ) -> CandidateRun:
        """Return the entrant's screening, or with ``again`` its run of the whole plan.

        Raises OutOfTime if it would not leave ``reserve_s``, and EngineError if no run was saved.
        """
        settings = for_a_search(entrant.settings)
        through = self._setup.through
        if not again:
            settings = for_screening(settings, through)
            through = len(settings.stage)
        folder = self._out / (f"{entrant.folder}.again" if again else entrant.folder)
        depends_on = [Redactor(settings).settings(settings), entrant.sweeps, self._setup.conditions]
        max_spoiled = self._setup.given.limits.max_spoiled
        tuning = Tuning(
            key=digest([*depends_on, reference and [reference.run.began, max_spoiled]]),
            sweeps=entrant.sweeps,
            screens=not again,
            soaks=again or reference is None or settings.window is not None,
            max_spoiled=max_spoiled,
        )
        if reference:
            tuning.reference = str(reference.folder.absolute())
            # A slower candidate is still of use if the reference fails its own gates.
            tuning.drop_below = reference.pace if reference.report.verdict == "pass" else None
        found = _saved(folder, tuning.key)
        if found and _is_final(found):
            self._say(f"{entrant.name}: keeping the run in {folder}")
            return found
        deadline = self._deadline - reserve_s
        # A candidate can be far quicker than the reference, so half its time is worth a try.
        if deadline - time.monotonic() < (reference.seconds / 2 if reference and not again else 0):
            raise OutOfTime("What was left of time_budget was too short for it.")
        doing = "running the whole plan" if again else "screening"
        self._say(f"{entrant.name}: {doing}; pytest's output is in {folder}.log")
        ending = self._run(settings, through, tuning, folder, deadline)
        if (new := _saved(folder, tuning.key)) and not (found and found.run.began == new.run.began):
            return new
        raise EngineError(ending)

    def _run(
        self, settings: Settings, through: int, tuning: Tuning, folder: Path, deadline: float
    ) -> str:
        """Return how pytest ended."""
        redact = Redactor(settings)
        with tempfile.TemporaryDirectory(prefix="batchgpu-") as private:
            has_secrets = redact.settings(settings) != settings
            file = Path(private if has_secrets else self._out, f"{folder.name}.settings.toml")
            write_atomically(file, as_toml(settings, file.parent, with_secrets=True))
            command = [
                *(sys.executable, "-m", "pytest", "-p", "batchgpu"),
                f"--gpu-stage={through}",
                f"--gpu-config={file}",
                f"--gpu-out={folder}",
                f"--gpu-tuning={msgspec.json.encode(tuning).decode()}",
            ]
            log = Path(f"{folder}.log")
            quiet = {"GITHUB_STEP_SUMMARY": ""}
            child = Child(command, SpawnOptions(log, quiet, secrets=redact.secrets))
            try:
                if asyncio.run(child.wait(deadline - time.monotonic())) is None:
                    raise OutOfTime("time_budget ran out during its run.")
            finally:
                asyncio.run(child.stop())
        return f"pytest {child.how_it_ended()}.{child.log_tail()}"


def _saved(folder: Path, key: str) -> CandidateRun | None:
    try:
        run = read_run(folder)
        session = read_session(folder)
    except InputError:
        return None
    if run.tuning is None or run.tuning.key != key:
        return None
    return CandidateRun(
        folder, run, run.tuning, build_report(run, session, judge_again(run, session, folder))
    )


def _is_final(found: CandidateRun) -> bool:
    """An engine that did not start or died may have been repaired since, and so may a reference."""
    run = found.run
    is_reference = found.tuning.reference is None
    was_cut_short = any(stage.failure for stage in run.stages) and not found.tuning.dropped
    return not (run.failure or was_cut_short or (is_reference and not is_usable_reference(found)))


def is_usable_reference(reference: CandidateRun) -> bool:
    """A reference may be too slow, which is what a search is for, but its answers have to hold."""
    failed = {verdict.name for verdict in reference.report.verdicts if verdict.failed}
    if reference.run.failure or any(stage.failure for stage in reference.run.stages):
        return False
    return failed <= {gate.name for gate in (checks.batch_size, checks.latency, checks.window)}
