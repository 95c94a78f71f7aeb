"""Finds the batch size at which an engine is fastest. The stages then judge it at that size."""

import itertools
import time
from collections.abc import Callable, Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import REMEDIABLE, needs_a_probe
from pytest_batchgpu.analysis.steady import steady_pace
from pytest_batchgpu.errors import Dropped, EngineError
from pytest_batchgpu.evidence.load import summarise_load
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.tuning import Pace, Tuning
from pytest_batchgpu.plan.planner import with_batch_size
from pytest_batchgpu.plan.steps import SOAK
from pytest_batchgpu.rig.feeder import LoadPattern, Observed
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.stages.cap_probe import probe_for_a_cap
from pytest_batchgpu.stages.laps import laps
from pytest_batchgpu.stages.prepare import plan_again
from pytest_batchgpu.workload.workload import Workload

_WAVES = 3
_FEWEST_RECORDS = 40
_LEAST_S = 0.7
_LAPS_APART = 10**6
_MUCH_PREEMPTED = 0.1
_CLEARLY_SLOWER = 0.85


def sweep(run: Run, tuning: Tuning, engine: EngineHandle, workload: Workload) -> None:
    """Fill in ``tuning``, and give a candidate's plan the best size. Raises Dropped."""
    stage = run.plan[run.through - 1]

    def measure(size: int) -> Pace:
        try:
            step = _send(engine, workload, size, _LAPS_APART * (len(tuning.paces) + 1))
        except EngineError as error:
            message = f"At batch {size}: {error}"
            if size > stage.batch_size:
                message += "\nSet tune.max_batch_size below that."
            raise EngineError(message) from None
        tuning.paces.append(steady_pace(step, run.settings.limits))
        return tuning.paces[-1]

    best = measure(stage.batch_size)
    if tuning.sweeps and best.records_per_s:
        best = climb(best, measure, min(stage.records, run.settings.tune.max_batch_size or 2**62))
    tuning.best = best
    floor = tuning.drop_below
    if (
        floor
        and 0 < best.records_per_s < _CLEARLY_SLOWER * floor.records_per_s
        and floor.beats(best)
    ):
        tuning.dropped = True
        raise Dropped(
            f"It was dropped before its gates: its best is {units.number(best.records_per_s)}"
            f" records a second, and the reference does {units.number(floor.records_per_s)}."
        )
    if tuning.reference and best.batch_size != stage.batch_size:
        plan_again(run, with_batch_size(run.settings, best.batch_size), workload)


def climb(start: Pace, measure: Callable[[int], Pace], most: int) -> Pace:
    """Double the batch size for as long as that is faster, or else lower it likewise."""
    best = start
    while best.in_limits and best.limited_by not in REMEDIABLE and most >= 1.25 * best.batch_size:
        larger = measure(min(most, 2 * best.batch_size))
        if not (larger.in_limits and larger.beats(best)):
            break
        best = larger
    if best.limited_by == "max_num_seqs":  # The stages would fail a batch that is over the cap.
        return measure(best.held)
    if best is not start:
        return best
    while size := _smaller(best):
        smaller = measure(size)
        if not (smaller.beats(best) or (not best.in_limits and _waits_less(smaller, best))):
            break
        best = smaller
    return best


def _smaller(pace: Pace) -> int:
    """Return the next size down, or 0. A queue costs no speed, unless the engine preempts."""
    if not (pace.in_limits and pace.limited_by in ("kv_cache", "prefill")):
        return pace.batch_size // 2
    return int(0.9 * pace.held) if pace.preemptions_per_record > _MUCH_PREEMPTED else 0


def _waits_less(pace: Pace, than: Pace) -> bool:
    return pace.in_limits or bool(pace.p99_s and than.p99_s and pace.p99_s < 0.8 * than.p99_s)


def _send(engine: EngineHandle, workload: Workload, size: int, first_lap: int) -> Step:
    """Keep the engine full for a few waves. The step is like a soak, but keeps no text."""
    engine.reset_cache()
    step = Step(name=SOAK.name, batch_size=size, ids=[])
    observed = Observed()
    began = time.monotonic()
    lengths = []

    def has_enough() -> bool:
        gauges = engine.gauges
        wave = min(size, gauges.running) if gauges and gauges.waiting else size
        is_long_enough = time.monotonic() - began > _LEAST_S
        return is_long_enough and len(step.outcomes) >= max(_FEWEST_RECORDS, _WAVES * wave)

    def bodies() -> Iterator[Body]:
        for task in itertools.takewhile(lambda _: not has_enough(), laps(workload, first_lap)):
            body = workload.prompter.body(task.record, task.padding)
            lengths.append(prompt_length(body))
            yield body

    for result in engine.stream(bodies(), LoadPattern(size, engine.settings.feed), observed):
        done = result.completion
        step.outcomes.append(
            Outcome(
                stage=0,
                step=step.name,
                id=str(result.position),
                correct=None,
                error=done.error,
                latency_s=None if done.error else done.latency_s,
                ended_s=result.started + done.latency_s,
                prompt_tokens=done.prompt_tokens,
                output_tokens=done.output_tokens,
                prompt_chars=lengths[result.position],
                output_chars=len(done.text),
            )
        )
    step.elapsed_s = time.monotonic() - began
    step.peak_in_flight = observed.peak_in_flight
    request = workload.request(workload.records[0])
    if route_of(request).limit_field:
        step.load = summarise_load(observed.readings, size)
    if needs_a_probe(step):
        step.probe_load = probe_for_a_cap(engine, size, chat="prompt" not in request)
    return step
