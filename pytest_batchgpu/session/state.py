"""What the fixtures of one pytest session share. It is made when the first of them is used."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import msgspec
import pytest

from pytest_batchgpu.engines.factory import with_an_engine
from pytest_batchgpu.errors import BatchGpuError
from pytest_batchgpu.machine.nvml import Nvml
from pytest_batchgpu.report.progress import ProgressMeter
from pytest_batchgpu.session.demo import DEMO, falls_back_to_demo
from pytest_batchgpu.session.services import Services, open_services
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.sources import in_ci, load_settings
from pytest_batchgpu.settings.validate import validate
from pytest_batchgpu.stages.extensions import check_extensions
from pytest_batchgpu.text import escape_controls

_KEY: pytest.StashKey["SessionState"] = pytest.StashKey()
_NAMED_OPTIONS = ("model", "engine", "url", "dataset", "baseline", "out")


class PlainFailure(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    def __init__(self, error: BatchGpuError, message: str) -> None:
        super().__init__(message, pytrace=False)
        self.error = error


class SessionState:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.settings = _read_settings(config)
        check_extensions(self.settings, self.settings.extensions)
        with_an_engine(self.settings)  # A wrong name ends the session, as any wrong setting does.
        self.nvml = Nvml()
        self.demo = config.option.gpu_demo or falls_back_to_demo(self.settings, self.nvml.info)
        if self.demo and not config.option.gpu_demo:
            self.settings = msgspec.structs.replace(DEMO, out=self.settings.out)
        self.notes: list[str] = []
        self.meter = ProgressMeter(self._write, live=_is_a_terminal(config))
        self.services: Services | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(self.nvml.close)
        config.add_cleanup(self.close)

    @classmethod
    def of(cls, config: pytest.Config) -> "SessionState":
        if _KEY not in config.stash:
            config.stash[_KEY] = cls(config)
        return config.stash[_KEY]

    @property
    def arguments(self) -> list[str]:
        """pytest's arguments without --gpu-out, for a command that repeats this run."""
        words = list(map(str, self._config.invocation_params.args))
        given = [
            word
            for before, word in itertools.pairwise(["", *words])
            if "--gpu-out" not in (before, word.partition("=")[0])
            and not word.startswith("--gpu-tuning=")
        ]
        return Redactor(self.settings).arguments(given)

    def open(self, logs: Path) -> Services:
        """Create the session's services. Child processes log to the folder ``logs``."""
        services = open_services(
            self.settings, self.nvml, logs, note=self.note, on_wait=self.meter.tick
        )
        self.services = self._cleanup.enter_context(services)
        return self.services

    def settings_for(self, node: pytest.Item, **changes: object) -> Settings:
        """The session's settings under a test's ``gpu_engine`` markers, the nearest last."""
        table = msgspec.to_builtins(self.settings)
        markers = [mark.kwargs for mark in node.iter_markers("gpu_engine")]
        for layer in (*reversed(markers), changes):
            for key, value in layer.items():
                both_tables = isinstance(value, dict) and isinstance(table.get(key), dict)
                table[key] = table[key] | value if both_tables else value
        return validate(table)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self.meter.say(f"batchgpu: {escape_controls(message)}")

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def failing_plainly(self) -> Iterator[None]:
        """Our own errors fail a test with their message, and no traceback."""
        try:
            yield
        except BatchGpuError as error:
            raise PlainFailure(
                error, escape_controls(Redactor(self.settings)(str(error)))
            ) from None

    @contextmanager
    def starting_an_engine(self) -> Iterator[None]:
        if self.demo and self._config.option.gpu_stage is None and not self._config.option.gpu_demo:
            self.note("DEMO. Nothing is configured and there is no GPU, so a tiny model stands in.")
        self.meter.show("starting the engine", 0, None, unit="")
        try:
            with self.failing_plainly():
                yield
        finally:
            self.meter.clear()

    def _write(self, text: str) -> None:
        plugins = self._config.pluginmanager
        capture = plugins.get_plugin("capturemanager")
        terminal = plugins.get_plugin("terminalreporter")
        if terminal:
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                if text.startswith("\r"):  # pytest would count a redraw into its line's width.
                    print(text, end="", flush=True)
                else:
                    terminal.write(text, flush=True)


def _read_settings(config: pytest.Config) -> Settings:
    option = config.option
    here = config.invocation_params.dir
    named = {name: getattr(option, f"gpu_{name}") for name in _NAMED_OPTIONS}
    named["reuse"] = option.gpu_reuse or None
    file = here / Path(option.gpu_config).expanduser() if option.gpu_config else None
    if option.gpu_demo:
        return load_settings(file, named, option.gpu_set, base=DEMO)
    return load_settings(file, named, option.gpu_set, search_from=here)


def _is_a_terminal(config: pytest.Config) -> bool:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    isatty = (terminal or sys.stdout).isatty  # In pytest 8.4.0 it is a plain flag.
    return not in_ci() and bool(isatty() if callable(isatty) else isatty)
