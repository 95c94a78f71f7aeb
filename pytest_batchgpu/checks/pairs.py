"""Pairs each answer with its control, the same record's earlier answer, and compares the two."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_batchgpu.evidence.answers import Answers, TextPair
from pytest_batchgpu.evidence.margins import SAMPLE, sample_key
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.plan.steps import LONG_CONTROL, MORE
from pytest_batchgpu.text import one_line


class Pair(NamedTuple):
    before: Outcome
    """The control."""
    after: Outcome
    batch_size: int
    """The one that ``before`` ran at."""

    @property
    def is_answered(self) -> bool:
        return not (self.before.error or self.after.error)


def pair_up(stage: StageEvidence, step: Step) -> list[Pair]:
    """Pair each of a step's answers with its control, if it has one.

    Of a soak, only each record's last answer is paired.
    """
    outcomes = step.latest if step.kind.repeats_records else step.outcomes
    return list(filter(None, map(pairing(stage, step), {o.id: o for o in outcomes}.values())))


def pairing(stage: StageEvidence, step: Step) -> Callable[[Outcome], Pair | None]:
    """Return a function that pairs an outcome of ``step`` with its control.

    The control is the record's first answer in ``control_steps``. A record that was gathered again
    has its control's answer of the same lap, if there is one. In a soak, a record that the ramp
    lacks has its own first lap as the control. A padded prompt's is the same padded prompt on a
    quiet engine, because padding makes even a healthy model's answers worse.
    """
    controls: dict[str, tuple[Outcome, int]] = {}
    sources = control_steps(stage, step)
    if step.kind.repeats_records:
        sources.append(step)
    for source in sources:
        for outcome in source.outcomes:
            if source.kind.is_gathered or not outcome.lap:
                controls.setdefault(outcome.id, (outcome, source.batch_size))

    quiet = {
        outcome.id: (outcome, source.batch_size)
        for source in stage.saved.steps
        if source.kind is LONG_CONTROL and source.finished
        for outcome in source.outcomes
    }

    def pair(outcome: Outcome) -> Pair | None:
        among = quiet if outcome.padded else controls
        key = outcome.id if outcome.step == MORE.name and outcome.id in among else outcome.record_id
        control, batch_size = among.get(key, (outcome, 0))
        return None if control is outcome else Pair(control, outcome, batch_size)

    return pair


def control_steps(stage: StageEvidence, step: Step) -> list[Step]:
    """Return the steps so far of the ramp, and those gathered, from the smallest batch size up.

    For a step that is one of them, only those at a smaller batch size count.
    """
    steps = [
        each
        for saved in stage.run.stages
        for each in saved.steps
        if saved.number <= stage.number and each.finished and is_of_the_ramp(each)
    ]
    if is_of_the_ramp(step):
        later = stage.ramp_so_far[_place_of(step, stage.ramp_so_far) :]
        smaller = (each for each in steps if each.batch_size < step.batch_size)
        steps = [each for each in smaller if not any(each is other for other in later)]
    return sorted(steps, key=lambda each: each.batch_size)


def is_of_the_ramp(step: Step) -> bool:
    return step.kind.in_ramp or step.kind.is_gathered


def _place_of(step: Step, steps: Sequence[Step]) -> int:
    return next((place for place, each in enumerate(steps) if each is step), len(steps))


def has_pairs(stage: StageEvidence) -> bool:
    """Whether any step that the gate will judge has controls."""
    return stage.ahead.has_a_larger_batch or not all(kind.in_ramp for kind in stage.planned_kinds)


def noise_in(stage: StageEvidence, step: Step) -> list[TextPair]:
    """Return two answers to each record that the step's controls answered twice."""
    first: dict[str, Outcome] = {}
    second: dict[str, Outcome] = {}
    for outcome in (each for source in control_steps(stage, step) for each in source.answered):
        if first.setdefault(outcome.record_id, outcome) is not outcome:
            second.setdefault(outcome.record_id, outcome)
    return Answers.of(stage, second.values()).beside(Answers.of(stage, first.values()))


def sampled_pairs(stage: StageEvidence, step: Step) -> list[Pair]:
    """Return a sample of the records' last answers, with their controls, where both were answered.

    Numbers can be compared only for the very same prompt, without a lap's tag. A record that was
    gathered again keeps its first answer, so that a repeat cannot cover up a bad one.
    """
    # The dict keeps each record's last entry: a soak's last lap, or else the first answer.
    in_order = sorted(
        step.outcomes, key=lambda o: o.lap or 0, reverse=not step.kind.repeats_records
    )
    latest = {
        pair.after.record_id: pair
        for pair in map(pairing(stage, step), in_order)
        if pair and not (pair.after.numbers and pair.before.prompt_chars != pair.after.prompt_chars)
    }
    pairs = [pair for pair in latest.values() if pair.is_answered]
    return sorted(pairs, key=lambda pair: sample_key(pair.after.record_id))[:SAMPLE]


def answers_in(stage: StageEvidence, pairs: Sequence[Pair]) -> tuple[Answers, Answers]:
    """Return the controls and the answers of some pairs."""
    controls = Answers.of(stage, (pair.before for pair in pairs))
    return controls, Answers.of(stage, (pair.after for pair in pairs))


def change_in(step: Step, pairs: Sequence[Pair]) -> str:
    """Say what changed between the controls and the step."""
    if not is_of_the_ramp(step):
        return "since their first answers"
    sizes = " or ".join(map(str, sorted({pair.batch_size for pair in pairs})))
    return f"when the batch size went from {sizes} to {step.batch_size}"


def describe(outcome: Outcome) -> str:
    name = f"  id {one_line(outcome.id, 60)}"
    if outcome.error:
        return f"{name}: {one_line(outcome.error)}"
    if outcome.thinking:
        return f'{name}: cut off while thinking ("...{one_line(outcome.ending)}")'
    expected = f"expected {one_line(outcome.expected, 60)}, " if outcome.expected else ""
    got = one_line(outcome.answer or "no readable answer", 60)
    return f'{name}: {expected}got {got} ("...{one_line(outcome.ending)}")'
