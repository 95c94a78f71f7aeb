"""What a run does for ``batchgpu tune``: it finds its fastest batch size, and may end early."""

from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import REMEDIABLE, cap_in, capacity_in
from pytest_batchgpu.analysis.pace import measure_pace
from pytest_batchgpu.analysis.settling import Goal
from pytest_batchgpu.checks.gates.latency import percentile_limits
from pytest_batchgpu.errors import Dropped, EngineError
from pytest_batchgpu.evidence.reader import read_run
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import StageEvidence, answered_stages
from pytest_batchgpu.evidence.steps import Step
from pytest_batchgpu.evidence.tuning import Pace, Tuning
from pytest_batchgpu.plan.planner import with_batch_size
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.prepare import plan_again
from pytest_batchgpu.stages.steps.soak import keep_full
from pytest_batchgpu.stats import finite, percentile
from pytest_batchgpu.tune.quality import judge_quality

_ROUGH_PACE = Goal(batches=1, least_records=40, least_s=0.7)
_MOST_S = 600.0
"""At one batch size. A request that hangs would keep the pace from ever being known."""
_LAPS_APART = 10**6
_PROBE_TOKENS = 256
"""A doubled batch takes a while to arrive, and the engine has to stand at its cap for longer."""
_MUCH_PREEMPTED = 0.1
_CLEARLY_SLOWER = 0.85


class TunedRun:
    """The tuner's part in a screening. It saves what it finds in ``tuning``.

    The sweep's steps are short soaks. Their records are saved as stage 0, which no gate judges.
    """

    def __init__(self, run: Run, tuning: Tuning) -> None:
        self._run = run
        self._tuning = tuning
        self._has_gauges = False

    def sweep(self, context: StepContext) -> None:
        """Find the best batch size, and give it to a candidate's plan."""
        run = self._run
        tuning = self._tuning
        stage = run.plan[run.through - 1]
        best = self._measure(context, stage.batch_size)
        if tuning.sweeps and best.records_per_s:
            most = min(stage.records, run.settings.tune.max_batch_size or stage.records)
            best = climb(best, lambda size: self._measure(context, size), most)
            # Whether a higher cap is worth proposing depends on the gain from half of this one.
            at_its_cap = tuning.paces[-1].limited_by == "max_num_seqs" and len(tuning.paces) == 2
            if tuning.reference is None and at_its_cap and best.batch_size > 1:
                self._measure(context, best.batch_size // 2)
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
            plan_again(run, with_batch_size(run.settings, best.batch_size), context.workload)

    def check_answers(self, stage: StageEvidence) -> None:
        """End a candidate's run if the search is going to reject its answers anyway."""
        tuning = self._tuning
        if tuning.reference is None or not stage.is_last:
            return
        folder = Path(tuning.reference)
        old = answered_stages(read_run(folder), folder)
        limits = structs.replace(stage.limits, max_spoiled=tuning.max_spoiled)
        settings = structs.replace(self._run.settings, limits=limits)
        if old and judge_quality(old[-1], stage, settings).loss.failed:
            tuning.dropped = True
            raise Dropped("Its run was ended early, for its answers.")

    def _measure(self, context: StepContext, size: int) -> Pace:
        run = self._run
        paces = self._tuning.paces
        try:
            if capped := self._with_only_a_longer_queue(context, size):
                paces.append(capped)
                return capped
            lap = _LAPS_APART * (len(paces) + 1)
            step = keep_full(context, size, _ROUGH_PACE, most_s=_MOST_S, first_lap=lap)
        except EngineError as error:
            message = f"At batch {size}: {error}"
            if size > run.plan[run.through - 1].batch_size:
                message += "\nSet tune.max_batch_size below that."
            raise EngineError(message) from None
        self._has_gauges = step.load is not None
        paces.append(pace_of(step, run.settings))
        return paces[-1]

    def _with_only_a_longer_queue(self, context: StepContext, size: int) -> Pace | None:
        """If the last size had already reached the engine's cap, this one has the same pace."""
        last = self._tuning.paces[-1] if self._has_gauges else None
        if last and size > last.batch_size:
            cap = cap_in(context.probe(size, _PROBE_TOKENS), size)
            if cap and cap <= last.batch_size:
                return structs.replace(last, batch_size=size, held=cap, limited_by="max_num_seqs")
        return None


def pace_of(step: Step, settings: Settings) -> Pace:
    """Sum up a step that kept the engine full."""
    limits = settings.limits
    total = len(step.outcomes)
    measured = measure_pace(step, waves=settings.feed == "waves") if step.answered else None
    capacity = capacity_in(step)
    waits = [outcome.wait_s for outcome in step.outcomes]
    is_in_time = all(
        (each.of(step.outcomes) or 0) <= most for each, most in percentile_limits(limits)
    )
    held = step.batch_size
    if capacity.cap or capacity.limited_by:
        held = capacity.cap or capacity.held or held
    return Pace(
        batch_size=step.batch_size,
        records_per_s=measured.records_per_s if measured else 0.0,
        error=measured.error if measured else 0.0,
        p99_s=finite(percentile(waits, 99)),
        held=held,
        limited_by=capacity.limited_by,
        preemptions_per_record=(step.load.preemptions or 0) / total if step.load else 0.0,
        in_limits=is_in_time and len(step.failed) <= limits.max_error_rate * total,
    )


def climb(start: Pace, measure: Callable[[int], Pace], most: int) -> Pace:
    """Double the batch size for as long as that is faster, or else lower it likewise."""
    best = start
    is_level = False
    while best.in_limits and best.limited_by not in REMEDIABLE and most >= 1.25 * best.batch_size:
        larger = measure(min(most, 2 * best.batch_size))
        if not (larger.in_limits and larger.beats(best)):
            is_level = not best.beats(larger)  # Then a smaller batch is no faster either.
            break
        best = larger
    if best.limited_by == "max_num_seqs":  # The stages would fail a batch that is over the cap.
        return measure(best.held)
    if best is not start or is_level:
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
