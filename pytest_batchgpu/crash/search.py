"""Draws crash schedules with Hypothesis, and shrinks one that fails."""

import contextlib
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from pytest_batchgpu.crash.schedule import MOMENTS, SIGNALS, Kind, Schedule, Stop

MAX_STOPS = 3


def draw_schedules(
    count: int, records: int, kinds: Sequence[Kind], torn: bool, seed: int
) -> list[Schedule]:
    """Up to ``count`` different schedules; the same ones for the same seed."""
    stops = st.builds(
        Stop,
        st.sampled_from(kinds),
        st.sampled_from(("after", "during", *MOMENTS)),
        st.integers(1, max(1, records - 1)),
        st.booleans() if torn else st.just(False),
    ).map(_normal)
    drawn: dict[Schedule, None] = {}

    def collect(schedule: Schedule) -> bool:
        if len(drawn) < count:
            drawn[schedule] = None
        return False

    schedules = st.lists(stops, min_size=1, max_size=MAX_STOPS).map(tuple)
    _find(schedules, collect, 3 * count, seed)
    return list(drawn)


def shrink(failing: Schedule, fails: Callable[[Schedule], bool], seed: int) -> None:
    """Try ``fails`` on ever smaller parts of a schedule: fewer, earlier and simpler stops."""

    def smaller(stop: Stop) -> st.SearchStrategy[Stop | None]:
        torn = st.booleans() if stop.torn else st.just(False)
        kinds = st.sampled_from(list(dict.fromkeys(["kill", stop.kind])))
        return st.none() | st.builds(
            Stop, kinds, st.just(stop.moment), st.integers(1, stop.n), torn
        )

    parts = st.tuples(*map(smaller, failing)).map(lambda stops: tuple(filter(None, stops)))
    _find(parts, lambda schedule: bool(schedule) and fails(schedule), 30, seed)


def _normal(stop: Stop) -> Stop:
    counted = stop.moment in ("after", "during")
    return stop._replace(n=stop.n if counted else 1, torn=stop.torn and stop.kind in SIGNALS)


def _find(
    schedules: st.SearchStrategy[Schedule],
    wanted: Callable[[Schedule], bool],
    tries: int,
    seed: int,
) -> None:
    settings = hypothesis.settings(
        max_examples=tries,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
        derandomize=False,
    )
    with _private_home(), contextlib.suppress(NoSuchExample):
        hypothesis.find(schedules, wanted, settings=settings, random=random.Random(seed))


@contextlib.contextmanager
def _private_home() -> Iterator[None]:
    """Keep Hypothesis's caches out of the user's working directory."""
    with tempfile.TemporaryDirectory() as home:
        configuration.set_hypothesis_home_dir(home)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(None)
