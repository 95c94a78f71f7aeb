"""The run that ``--gpu-stage`` asks for, from its folder to its exit status."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from pytest_batchgpu import checks
from pytest_batchgpu.checks.conclusion import left_out, not_judged
from pytest_batchgpu.checks.table import installed_gates
from pytest_batchgpu.engines.listing import with_a_listed_model
from pytest_batchgpu.errors import InputError, SaveError, explain
from pytest_batchgpu.evidence.requests import MOST_REQUESTS, SavedRequest, write_requests
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.stage import StageEvidence, asked_stages
from pytest_batchgpu.evidence.tuning import Tuning
from pytest_batchgpu.evidence.writer import HOME, RunWriter
from pytest_batchgpu.plan.planner import check_stage_exists
from pytest_batchgpu.report.document import Report, build_report
from pytest_batchgpu.report.files import (
    withdraw_reports,
    write_baseline,
    write_report_json,
    write_reports,
)
from pytest_batchgpu.report.terminal import summary_lines, verdict_line
from pytest_batchgpu.rig.defaults import resolve
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.session.collection import SuiteCollection
from pytest_batchgpu.session.items import GateItems, stage_of
from pytest_batchgpu.session.state import SessionState
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.sources import in_ci
from pytest_batchgpu.stages.collector import StageCollector
from pytest_batchgpu.stages.extensions import gates_left_off
from pytest_batchgpu.stages.prepare import prepare
from pytest_batchgpu.stages.recorder import Recorder
from pytest_batchgpu.text import escape_controls
from pytest_batchgpu.tune.sweep import TunedRun
from pytest_batchgpu.workload.models import with_one_of
from pytest_batchgpu.workload.workload import models_named

NAME = "batchgpu-run"
DEMO_STAGES = 3
DEMO_BANNER = (
    "batchgpu: DEMO. This runs a tiny model on practice questions, and says nothing about your"
    " model or GPU."
)


def register_staged_run(config: pytest.Config) -> None:
    if config.getoption("numprocesses", None) or config.getoption("tx", None):
        raise pytest.UsageError(
            "--gpu-stage cannot run under xdist: each worker would start its own engine."
            " Remove -n, or pass -n0."
        )
    try:
        staged = StagedRun(config, SessionState.of(config))
    except InputError as error:
        raise pytest.UsageError(escape_controls(str(error))) from None
    config.pluginmanager.register(staged, NAME)
    config.pluginmanager.register(staged.items)
    settings = staged.run.settings
    installed = list(installed_gates(settings).values())
    config.pluginmanager.register(SuiteCollection(config, settings.gate_files, installed))


class StagedRun:
    """The pytest plugin of one run.

    It prepares the run before collection, and opens the folder when the test loop starts. The first
    gate of a stage to ask for evidence runs that whole stage. At the session's end it writes the
    reports and sets the exit status.
    """

    def __init__(self, config: pytest.Config, state: SessionState) -> None:
        self._config = config
        self._state = state
        self._began = time.monotonic()
        through = DEMO_STAGES if config.option.gpu_stage is None else config.option.gpu_stage
        check_stage_exists(state.settings, through)
        state.settings = resolve(state.settings, state.nvml.info)
        tuning = msgspec.json.decode(config.option.gpu_tuning or "null", type=Tuning | None)
        self.run, self._workload = prepare(
            state.settings, through, state.nvml.info, demo=state.demo, tuning=tuning
        )
        listed = with_a_listed_model(models_named(self._workload.records), state.settings)
        state.settings = with_one_of(self._workload.own_models, listed)
        reruns = config.getoption("lf", False) or config.getoption("stepwise", False)
        self._session = SessionRecord(narrowed=bool(reruns))
        self._notes_on_the_data = list(map(Redactor(state.settings), self._workload.notes))
        state.notes += [*self._notes_on_the_data, *gates_left_off(state.settings)]
        self.run.notes = state.notes
        self.run.arguments = state.arguments
        self.items = GateItems(self.run, self._session, Redactor(state.settings))
        self._open: tuple[RunWriter, StageCollector] | None = None
        self._cleanup = ExitStack()
        self._report: Report | None = None

    def evidence(self, item: pytest.Item, engine: Callable[[], EngineHandle]) -> StageEvidence:
        """Return the evidence of a gate's stage. The first gate to ask for it runs the stage."""
        assert self._open, "the test loop opens the run"
        writer, collector = self._open
        number = stage_of(item)
        if not any(stage.number == number for stage in self.run.stages):
            try:
                collector.collect(number, self.items.selected_at(number), engine)
                self._save_progress(writer)
            except InputError as error:
                self.run.failure = Redactor(self._state.settings)(str(error))
                pytest.exit(escape_controls(self.run.failure), returncode=error.exit_status)
            finally:
                self._state.meter.clear()
        return StageEvidence(self.run, number, writer.folder, self.items.name_of(item))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.run.demo:
            self._say(DEMO_BANNER, yellow=True)

    def pytest_report_collectionfinish(self) -> list[str]:
        settings = self.run.settings
        route = f"at {', '.join(settings.urls)}" if settings.urls else f"on {settings.engine}"
        subject = f"{settings.model or 'the model'} {route}"
        plan = [f"  {_describe(stage)}" for stage in asked_stages(self.run)]
        notes = [f"batchgpu: {note}" for note in self._notes_on_the_data]
        lines = [f"batchgpu: {subject}, with {self.run.fingerprint.dataset}", *plan, *notes]
        return list(map(escape_controls, lines))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if not (self._config.option.collectonly or self._config.getoption("setupplan", False)):
            self._start()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            yield
        finally:
            if self._open:
                self._finish(session, self._open[0])

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._report and self._open:
            terminalreporter.section("batchgpu")
            for line in summary_lines(self._report, self._shown(self._open[0].folder)):
                terminalreporter.line(line)

    def pytest_unconfigure(self) -> None:
        """Print the verdict. This hook follows pytest's own summary, so it is the last line."""
        if report := self._report:
            colour = {"pass": "green", "fail": "red"}.get(report.verdict, "yellow")
            self._say(verdict_line(report), bold=True, **{colour: True})

    def _start(self) -> None:
        state = self._state
        settings = self._state.settings
        try:
            home = self._config.invocation_params.dir / HOME
            writer = RunWriter(self.run, self._session, home)
            self.run.name = writer.folder.name
            self._save_progress(writer)
            first = self._workload.records[:MOST_REQUESTS]
            requests = (SavedRequest(each.id, self._workload.request(each)) for each in first)
            write_requests(writer.folder, requests, Redactor(settings))
        except InputError as error:
            raise pytest.UsageError(escape_controls(str(error))) from None
        rig, sampler, watchdog, crash_harness = state.open(writer.folder)
        watchdog.limit_time(settings.time_budget, self._began)
        self._cleanup.callback(writer.close)
        self._cleanup.enter_context(sampler.listening(writer.sample))
        workload = self._workload
        meter = state.meter
        recorder = Recorder(workload, writer, sampler, watchdog, meter, Redactor(settings))
        tuning = self.run.tuning
        collector = StageCollector(
            self.run,
            writer.folder,
            settings,
            workload,
            rig,
            sampler,
            crash_harness,
            recorder,
            meter,
            watchdog,
            TunedRun(self.run, tuning) if tuning and tuning.screens else None,
        )
        self._open = writer, collector

    def _save_progress(self, writer: RunWriter) -> None:
        writer.save()
        write_report_json(writer.folder, build_report(self.run, self._session, self.items.verdicts))

    def _finish(self, session: pytest.Session, writer: RunWriter) -> None:
        run = self.run
        verdicts = self.items.verdicts
        status = session.exitstatus
        if status == pytest.ExitCode.INTERRUPTED:
            run.failure = "The run was interrupted."
        elif status == pytest.ExitCode.TESTS_FAILED and not any(each.failed for each in verdicts):
            run.failure = "A test that is not a gate failed."
        elif status not in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            run.failure = None
        if self._session.narrowed or not (run.failure or any(each.failed for each in verdicts)):
            self._session.left_out = left_out(run, self._session, verdicts)
            self._session.narrowed |= bool(not_judged(run, self._session, verdicts))
        try:
            with self._cleanup:
                if services := self._state.services:
                    services.rig.stop_warm()
                writer.save()
            self._report = build_report(run, self._session, verdicts)
            write_baseline(writer.folder, run, self._session)
            write_reports(writer.folder, run, self._report)
        except (SaveError, OSError) as error:
            run.failure = explain(error) if isinstance(error, OSError) else str(error)
            self._report = build_report(run, self._session, verdicts)
            withdraw_reports(writer.folder, self._report)
        finally:
            self._state.close()
        # A failed gate has already made the status 1. A run can also fail with no such item.
        if not self._report.is_acceptable(run.settings, in_ci=in_ci()):
            if self._report.verdict == "partial":
                self._report.reason += " In CI that fails, unless allow_partial is set."
            if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _shown(self, folder: Path) -> Path:
        here = self._config.invocation_params.dir
        return folder.relative_to(here) if folder.is_relative_to(here) else folder

    def _say(self, line: str, **markup: bool) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(line, **markup)


def _describe(stage: StageEvidence) -> str:
    """Return a stage's line in the plan that is printed after collection."""
    parts = list(map(str, stage.plan.steps))
    for kind in stage.planned_kinds:
        if not kind.in_ramp:
            up_to = "up to " if stage.plan.soak_ends_early else ""
            length = f" for {up_to}{stage.plan.soak_s:g} s" if kind.repeats_records else ""
            parts.append(kind.name + length)
    if checks.resume.judges(stage):
        parts.append("stop and resume")
    return f"stage {stage.number}: {'; '.join(parts)}"
