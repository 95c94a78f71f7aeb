"""Hands a verdict to pytest, and keeps it on the test's item for the reports."""

import functools
from collections.abc import Callable

import pytest

from pytest_batchgpu.checks.verdicts import all_of
from pytest_batchgpu.evidence.verdict import Verdict

VERDICT: pytest.StashKey[Verdict] = pytest.StashKey()
ENDED_BY_ITS_VERDICT: pytest.StashKey[bool] = pytest.StashKey()


def hand_in(item: pytest.Item, verdict: Verdict) -> None:
    """End the test if the verdict is a failure or a skip. Several verdicts are combined."""
    __tracebackhide__ = True
    if not isinstance(verdict, Verdict):
        pytest.fail(f"gpu_judge takes a Verdict, and got {verdict!r}.", pytrace=False)
    item.stash[VERDICT] = (
        all_of([item.stash[VERDICT], verdict]) if VERDICT in item.stash else verdict
    )
    item.stash[ENDED_BY_ITS_VERDICT] = verdict.verdict != "pass"
    figures = {"observed": verdict.observed, "limit": verdict.limit, "samples": verdict.samples}
    item.user_properties += [(name, value) for name, value in figures.items() if value is not None]
    if verdict.failed:
        doubt = "INCONCLUSIVE. " if verdict.verdict == "inconclusive" else ""
        pytest.fail(doubt + verdict.message, pytrace=False)
    if verdict.verdict == "skip":
        pytest.skip(verdict.message)


def judging_its_result(item: pytest.Item, test: Callable[..., object]) -> Callable[..., object]:
    """Wrap a test so that a verdict which it returns counts. pytest would only warn of it."""

    @functools.wraps(test)
    def wrapper(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        result = test(*arguments, **keywords)
        if not isinstance(result, Verdict):
            return result
        hand_in(item, result)
        return None

    return wrapper
