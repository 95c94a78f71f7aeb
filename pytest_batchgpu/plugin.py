"""The options and markers. A run that uses none of them imports no dependency of ours."""

import argparse

import pytest

from pytest_batchgpu.engines.table import ENGINE_HELP
from pytest_batchgpu.fixtures import crash, data, engines, gates, gpu
from pytest_batchgpu.session.ordering import group_by_engine


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("batchgpu", "staged load tests for batch LLM inference").addoption
    add("--gpu-stage", type=int, metavar="N", help="run stages 1 to N of the built-in suites")
    add("--gpu-config", metavar="FILE", help="settings in TOML (default: [tool.batchgpu])")
    add("--gpu-model", metavar="NAME", help="a hub name or a folder")
    add("--gpu-engine", metavar="KIND", help=ENGINE_HELP)
    add("--gpu-url", metavar="URL", help="a running OpenAI-compatible server")
    add("--gpu-dataset", metavar="X", help="gsm8k, practice, a file, a folder or a hub name")
    add("--gpu-baseline", metavar="DIR", help="an earlier run to compare with")
    add("--gpu-out", metavar="DIR", help="this run's folder (default: a new one in .batchgpu/)")
    add("--gpu-demo", action="store_true", help="run the demo: a tiny model on practice questions")
    add("--gpu-reuse", action="store_true", help="also compare a warm engine with fresh ones")
    add("--gpu-tuning", help=argparse.SUPPRESS)  # What batchgpu tune asks of its runs.
    add(
        "--gpu-set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set any key, such as gates.min_accuracy=0.85 (repeatable)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This is before pytest can refuse a run too, for an unknown option or a broken conftest.py."""
    option = early_config.known_args_namespace
    if option.gpu_stage is not None or option.gpu_demo:
        from pytest_batchgpu.session.superseding import supersede_the_last_run

        supersede_the_last_run(option, early_config.invocation_params.dir)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gpu_gate(tests=0): the test is a gate of every --gpu-stage stage"
    )
    config.addinivalue_line(
        "markers", "gpu_engine(**settings): the model, engine_args or other settings for this test"
    )
    # Not through pytest_plugins, which scans the installed packages once for each name.
    for fixtures in (crash, data, engines, gates, gpu):
        config.pluginmanager.register(fixtures)
    if config.option.help:
        return
    if config.option.gpu_stage is not None or config.option.gpu_demo:
        from pytest_batchgpu.session.staged_run import register_staged_run

        register_staged_run(config)
    elif config.option.gpu_reuse or config.option.gpu_baseline:
        raise pytest.UsageError(
            "--gpu-reuse and --gpu-baseline judge a staged run. Add --gpu-stage=N."
        )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    group_by_engine(items)
