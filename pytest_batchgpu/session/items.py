"""Makes one pytest item of every gate and stage, and keeps what each of them decided."""

import inspect
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path

import pytest
from msgspec import structs

from pytest_batchgpu.checks.conclusion import not_reached
from pytest_batchgpu.checks.definition import Gate
from pytest_batchgpu.checks.table import built_in_gates, gates_of, rank_of
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.session import SessionRecord, skip_notice
from pytest_batchgpu.evidence.stage import asked_stages
from pytest_batchgpu.evidence.verdict import Verdict, label
from pytest_batchgpu.session.collection import is_in_a_suite
from pytest_batchgpu.session.judging import (
    ENDED_BY_ITS_VERDICT,
    VERDICT,
    hand_in,
    judging_its_result,
)
from pytest_batchgpu.text import escape_controls

_FIXTURE = "stage_evidence"


class GateItems:
    """The pytest plugin that ties gates to items.

    It gives each gate an item for every stage that it judges, sorts them by stage, and skips those
    after a failed stage. Each item's outcome becomes a verdict.
    """

    def __init__(self, run: Run, session: SessionRecord, redact: Callable[[str], str]) -> None:
        self._run = run
        self._session = session
        self._redact = redact
        self._table = gates_of(run)
        self._verdicts: dict[str, Verdict] = {}
        self._selected: list[pytest.Item] = []

    @property
    def verdicts(self) -> list[Verdict]:
        return list(self._verdicts.values())

    def name_of(self, item: pytest.Item) -> str:
        """Return a gate's name. A user's test that has the name of one in the table is marked."""
        name = getattr(item, "originalname", item.name).removeprefix("test_")
        return name if is_in_a_suite(item) or name not in self._table else f"user_{name}"

    def selected_at(self, stage: int) -> set[Gate]:
        return {
            self._table[self.name_of(item)]
            for item in self._selected
            if is_in_a_suite(item) and stage_of(item) == stage
        }

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not metafunc.definition.get_closest_marker("gpu_gate"):
            return
        asked = asked_stages(self._run)
        if is_in_a_suite(metafunc.definition):
            asked = list(filter(self._table[self.name_of(metafunc.definition)].judges, asked))
        stages = [stage.number for stage in asked]
        if _FIXTURE not in metafunc.fixturenames:
            metafunc.fixturenames.append(_FIXTURE)
        metafunc.parametrize(_FIXTURE, stages, ids=[f"stage{n}" for n in stages], indirect=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, object, object]:
        """Drop a built-in gate that judges no stage. pytest would show it as skipped."""
        made = yield
        if isinstance(made, list):
            return [item for item in made if not is_in_a_suite(item) or stage_of(item)]
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Note a file or folder of gates that is skipped, as by importorskip. It gives no item."""
        report = yield
        path = collector.path
        files = path.rglob("*.py") if path.is_dir() else [path]
        if report.skipped and any(b"gpu_gate" in file.read_bytes() for file in files):
            self._session.skipped.append(collector.nodeid)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        """Sort after any plugin that shuffles: each stage builds on the one before."""
        for file in self._run.settings.gate_files if not session.testsfailed else ():
            where = Path(file).resolve()
            if not any(
                stage_of(item) and item.path.resolve().is_relative_to(where) for item in items
            ):
                raise pytest.UsageError(
                    f"gate_files names {file}, which gave no gate. Check that it is not skipped,"
                    " and that its tests are marked gpu_gate."
                )
        self._count_declared_tests(items)
        collected = sum(map(bool, map(stage_of, items)))
        yield
        last = self._run.through + 1
        items.sort(key=lambda item: (stage_of(item) or last, rank_of(self.name_of(item))))
        self._selected = [item for item in items if stage_of(item)]
        own = [item for item in self._selected if self.name_of(item) not in built_in_gates()]
        self._session.outside_gates = [label(self.name_of(item), stage_of(item)) for item in own]
        self._session.narrowed |= len(self._selected) < collected

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        stage = stage_of(item)
        failed = min((each.stage for each in self.verdicts if each.failed), default=None)
        if stage and failed and failed < stage:
            hand_in(item, not_reached(self.name_of(item), stage, failed))

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        test = pyfuncitem.obj
        if stage_of(pyfuncitem) and not inspect.iscoroutinefunction(test):
            pyfuncitem.obj = judging_its_result(pyfuncitem, test)
        try:
            return (yield)
        finally:
            pyfuncitem.obj = test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        stage = stage_of(item)
        has_failed = item.nodeid in self._verdicts and self._verdicts[item.nodeid].failed
        if not stage or has_failed or (report.passed and report.when != "call"):
            return report
        if (verdict := self._verdict_of(item, report, call)) is not None:
            name = self.name_of(item)
            self._verdicts[item.nodeid] = structs.replace(verdict, name=name, stage=stage)
            self._session.outside_verdicts = [
                self._verdicts[each.nodeid]
                for each in self._selected
                if each.nodeid in self._verdicts and self.name_of(each) not in built_in_gates()
            ]
        return report

    def _count_declared_tests(self, items: list[pytest.Item]) -> None:
        """Count the tests that the user's gates declare, before -k can deselect any."""
        declared: Counter[tuple[str, int]] = Counter()
        for item in items:
            marker = item.get_closest_marker("gpu_gate")
            if marker and (tests := marker.kwargs.get("tests", 0)):
                if not (isinstance(tests, int) and tests > 0):
                    raise pytest.UsageError(f"{item.nodeid}: gpu_gate's tests must be a count.")
                declared[self.name_of(item), stage_of(item)] += tests
        for (name, _), at_a_stage in declared.items():
            self._run.outside_tests[name] = at_a_stage * self._run.through

    def _verdict_of(
        self, item: pytest.Item, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> Verdict | None:
        """Return the verdict that the test handed in, unless pytest's outcome says otherwise."""
        given = item.stash.get(VERDICT, None)
        ended_by_it = item.stash.get(ENDED_BY_ITS_VERDICT, False)
        if given is not None and (
            given.failed or report.passed or (report.skipped and ended_by_it)
        ):
            return given
        cause = escape_controls(self._redact(call.excinfo.exconly()[:4000])) if call.excinfo else ""
        if report.failed:
            return Verdict(verdict="fail", message=cause or "The test failed.")
        if is_in_a_suite(item):  # Another plugin skipped it, so it counts as left out.
            return None
        if report.passed:
            return Verdict(verdict="pass", message="The test passed.")
        name = self.name_of(item)
        self._session.skipped.append(label(name, stage_of(item)))
        return Verdict(verdict="skip", message=cause, unproven=[skip_notice(name)])


def stage_of(item: pytest.Item) -> int:
    """Return the number of the stage that a gate judges, or 0 for a test that is not a gate."""
    number = item.callspec.params.get(_FIXTURE) if hasattr(item, "callspec") else None
    return number if isinstance(number, int) else 0
