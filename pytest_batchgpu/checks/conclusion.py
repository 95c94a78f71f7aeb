"""From the gates' verdicts to the run's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from msgspec import Struct

from pytest_batchgpu import units
from pytest_batchgpu.analysis.capacity import NEARLY_FULL, capacity_in, emptiest_step, shown_at_once
from pytest_batchgpu.checks.definition import Gate
from pytest_batchgpu.checks.gates.fidelity import fidelity
from pytest_batchgpu.checks.table import (
    built_in_gates,
    gates_at,
    gates_of,
    installed_gates,
    unchecked_limits,
)
from pytest_batchgpu.errors import InputError, NoEvidence, locate
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP, BAD_RECORDS, Bounds
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.session import SessionRecord
from pytest_batchgpu.evidence.stage import StageEvidence, asked_stages
from pytest_batchgpu.evidence.verdict import Verdict, label
from pytest_batchgpu.plan.stages import Plan, PlannedStage, largest_of
from pytest_batchgpu.settings.schema import Limits, Settings
from pytest_batchgpu.text import abbreviate, escape_controls

RunVerdict = Literal["pass", "fail", "inconclusive", "partial", "demo"]
_NONE_PASSED = None, "No stage passed."


class Conclusion(Struct, kw_only=True):
    verdict: RunVerdict
    reason: str
    largest_batch_size: int | None
    """That of the largest stage that passed, or what the engine was shown to hold."""
    bounds: Bounds
    unproven: list[str]

    def is_acceptable(self, settings: Settings, *, in_ci: bool) -> bool:
        """Whether the run exits 0."""
        if self.verdict == "partial":
            return settings.allow_partial or not in_ci
        return self.verdict in ("pass", "demo")


def judge_again(
    run: Run, session: SessionRecord, folder: Path | None = None, standing: Iterable[Verdict] = ()
) -> list[Verdict]:
    """Return every gate's verdict, from the saved evidence and ``run.settings``.

    A gate whose code is not at hand keeps its saved verdicts. The ``standing`` ones are kept too.
    """
    given = {verdict.label: verdict for verdict in standing}
    kept = [each for each in session.outside_verdicts if each.name not in gates_of(run)]
    verdicts: list[Verdict] = []
    for stage in asked_stages(run):
        ran = any(saved.number == stage.number for saved in run.stages)
        stopped = next((verdict.stage for verdict in verdicts if verdict.failed), None)
        for gate in gates_at(stage):
            if label(gate.name, stage.number) in given:
                verdicts.append(given[label(gate.name, stage.number)])
            elif stopped and not ran:
                verdicts.append(not_reached(gate.name, stage.number, stopped))
            elif label(gate.name, stage.number) not in session.left_out:
                verdicts.append(_judge(gate, replace(stage, folder=folder)))
        verdicts += [each for each in kept if each.stage == stage.number]
    return verdicts


def _judge(gate: Gate, stage: StageEvidence) -> Verdict:
    try:
        return gate(stage)
    except BaseException as error:  # sys.exit and pytest.skip are not verdicts either.
        if isinstance(error, InputError | KeyboardInterrupt) or gate.name in built_in_gates():
            raise
        message = escape_controls(locate(error))  # Under pytest, this would fail its item too.
        return Verdict(name=gate.name, stage=stage.number, verdict="fail", message=message)


def not_reached(name: str, stage: int, failed_stage: int) -> Verdict:
    return Verdict(name=name, stage=stage, verdict="skip", message=f"Stage {failed_stage} failed.")


def left_out(run: Run, session: SessionRecord, verdicts: Sequence[Verdict]) -> list[str]:
    """List the gates that were asked for, and have no verdict."""
    judged = {verdict.label for verdict in verdicts}
    asked = [
        label(gate.name, stage.number) for stage in asked_stages(run) for gate in gates_at(stage)
    ]
    return [each for each in asked + session.outside_gates if each not in judged]


def not_judged(run: Run, session: SessionRecord, verdicts: Sequence[Verdict]) -> list[str]:
    """List the gates that make a run partial: those that were left out or skipped.

    A gate that is not built in may find nothing to judge at some stages, but not at all of them.
    """
    judged = {verdict.name for verdict in verdicts if verdict.verdict != "skip"}
    always_skipped = [v.label for v in verdicts if v.name not in {*judged, *built_in_gates()}]
    return list(
        dict.fromkeys([*left_out(run, session, verdicts), *session.skipped, *always_skipped])
    )


def conclude(run: Run, session: SessionRecord, verdicts: Sequence[Verdict]) -> Conclusion:
    failures = [each for each in verdicts if each.failed]
    missing = not_judged(run, session, verdicts)
    cut_short = [stage.number for stage in run.stages if stage.failure]
    first_failed = min([failure.stage for failure in failures] + cut_short, default=run.through + 1)
    largest = _largest_fully_judged(run.plan[: first_failed - 1], missing)
    held, standing = _claim(StageEvidence(run, largest.number)) if largest else _NONE_PASSED
    bounds = bounds_in(each for each in verdicts if largest and each.stage == largest.number)
    claims = [*_never_tested(run), *(claim for each in verdicts for claim in each.unproven)]
    claims += _wider_than_their_aims(bounds, run.settings.limits)

    def conclusion(verdict: RunVerdict, reason: str) -> Conclusion:
        return Conclusion(
            verdict=verdict,
            reason=reason,
            largest_batch_size=held,
            bounds=bounds,
            unproven=list(dict.fromkeys(claims)),
        )

    if failures or (cut_short and not run.failure):
        names = [failure.name for failure in failures if failure.stage == first_failed]
        ending = StageEvidence(run, first_failed).saved.failure
        cause = (
            f"{ending.splitlines()[0].removesuffix('.')}."
            if ending
            else f"Gates: {abbreviate(names, 20)}."
        )
        if not (cut_short or run.failure) and all(v.verdict == "inconclusive" for v in failures):
            reason = f"Stage {first_failed} is undecided. {cause} {standing}"
            return conclusion("inconclusive", reason)
        return conclusion("fail", f"Stage {first_failed} failed. {cause} {standing}")
    if run.failure:
        return conclusion("fail", f"{run.failure} {standing}")
    if missing:
        return conclusion("partial", f"The run left out or skipped {abbreviate(missing, 3)}.")
    if session.narrowed:
        return conclusion("partial", "The run was narrowed.")
    if run.demo:
        caveat = "It says nothing about your model or GPU."
        return conclusion("demo", f"The demo passed. {caveat} {standing}")
    return conclusion("pass", f"{standing} {bounds.in_words(has_gold=run.has_gold)}")


def _claim(stage: StageEvidence) -> tuple[int | None, str]:
    """Return the batch size that a passed stage may claim, and a sentence that says so."""
    size = stage.plan.batch_size
    passed = "is the largest that passed"
    try:
        found = capacity_in(emptiest_step(stage))
    except NoEvidence:
        return _NONE_PASSED
    if found.limited_by:
        return found.held, (
            f"Stage {stage.number} {passed}. The engine held {found.held} of its {size} records at"
            f" once (limited by: {found.limited_by})."
        )
    if found.held is None:
        shown = shown_at_once(stage.main)
    elif stage.main.arrival_rate is not None:
        shown = found.held
    else:
        shown = size
    if shown < NEARLY_FULL * size:
        return shown, (
            f"Stage {stage.number} {passed}. Only {shown} of its {size} records were shown to run"
            " at once."
        )
    return size, f"Stage {stage.number} (batch {size}) {passed}."


def _largest_fully_judged(stages: Plan, missing: Sequence[str]) -> PlannedStage | None:
    judged = [
        stage
        for stage in stages
        if not any(name.endswith(label("", stage.number)) for name in missing)
    ]
    return largest_of(judged) if judged else None


def _wider_than_their_aims(bounds: Bounds, limits: Limits) -> Iterator[str]:
    why = "Few records, or answers that vary by themselves, leave the bound wider."
    if (bounds.accuracy_drop or 0) > (drop := ACCURACY_DROP.size_in(limits)):
        yield f"That accuracy fell by at most {units.points(drop)}. {why}"
    if (bounds.bad_records or 0) > (bad := BAD_RECORDS.size_in(limits)):
        yield f"That at most {units.share(bad)} of records are bad. {why}"


def _never_tested(run: Run) -> Iterator[str]:
    limits = run.settings.limits
    asked = run.plan[: run.through]
    if run.has_gold and not limits.min_accuracy:
        yield (
            "That accuracy is good enough: with no accuracy floor, only a broken engine fails."
            " Set gates.min_accuracy."
        )
    if not any(stage.rehearse for stage in asked):
        yield (
            "That long inputs, a part-filled batch and your own job's resume work:"
            " no rehearsal stage ran."
        )
    for key, _ in unchecked_limits(run, asked_stages(run)):
        yield f"That {key} is met: the stage that checks it did not run."
    for name, gate in installed_gates(run.settings).items():
        if not any(map(gate.judges, asked_stages(run))):
            yield f"That the gate {name} passes: it applies to no stage that ran."
    if run.settings.window is None:
        yield "That the batch fits its window: none is set. Set window.duration and window.input."
    for stage in asked:
        if stage.capped:
            yield (
                f"That a larger stage passes: the dataset capped stage {stage.number} at"
                f" {stage.records} records, at batch {stage.batch_size}."
            )
    steps = [step for stage in run.stages for step in stage.steps]
    if not all(step.cache_reset for step in steps[1:]):
        yield (
            "That new prompts run as fast as these repeated ones:"
            " the server's prefix cache could not be reset."
        )
    if run.gpus_inferred:
        yield (
            "That the GPU readings are the engine's alone: its GPUs were told from the others by"
            " their memory."
        )
    if steps and all(step.usage.mean_utilization == 0 for step in steps):
        yield "That the engine uses the GPU: its utilization was zero throughout."


def bounds_in(verdicts: Iterable[Verdict]) -> Bounds:
    """Return the widest bounds of one stage's verdicts.

    An answer by itself cannot show a swap, so bad records are bounded only beside controls.
    """
    found = [(each.name, *bound) for each in verdicts for bound in each.bounds.items()]
    drops = [bound for _, name, bound in found if name == ACCURACY_DROP.name]
    bad = {gate: bound for gate, name, bound in found if name == BAD_RECORDS.name}
    most_bad = max(bad.values()) if fidelity.name in bad else 1
    return Bounds(max(drops, default=None), most_bad if most_bad < 1 else None)
