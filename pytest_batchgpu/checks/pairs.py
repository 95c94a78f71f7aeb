"""Pairs each answer with its control, the same record's earlier answer, and compares the two."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pytest_batchgpu import units
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.margins import SAMPLE, sample_key
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import StageAhead
from pytest_batchgpu.plan.steps import LONG_CONTROL
from pytest_batchgpu.stats import detectable_drop, mcnemar
from pytest_batchgpu.text import one_line

FORMAT_VALIDITY = "Format validity"
_EXAMPLES = 5
_DOUBTFUL = 0.02
"""A drop that passes with a p-value under this is listed as not proven."""


class Pair(NamedTuple):
    before: Outcome
    """The control."""
    after: Outcome
    batch_size: int
    """The one that ``before`` ran at."""


def pair_up(stage: StageEvidence, step: Step) -> list[Pair]:
    """Pair each of a step's records with its control, if it has one. Each record comes once."""
    return list(filter(None, map(pairing(stage, step), step.latest)))


def pairing(stage: StageEvidence, step: Step) -> Callable[[Outcome], Pair | None]:
    """Return a function that pairs an outcome of ``step`` with its control.

    The control is the record's first answer in the ramp, at the smallest batch size that it ran at.
    For a step of the ramp, that size has to be smaller than the step's. In a soak, a record that
    the ramp lacks has its own first lap as the control. A padded prompt's is the same padded
    prompt on a quiet engine, because padding makes even a healthy model's answers worse.
    """
    earlier = list(itertools.takewhile(lambda each: each is not step, stage.ramp_so_far))
    if step.kind.in_ramp:
        earlier = [each for each in earlier if each.batch_size < step.batch_size]
    earlier.sort(key=lambda each: each.batch_size)
    if step.kind.repeats_records:
        earlier.append(step)
    controls: dict[str, tuple[Outcome, int]] = {}
    for source in earlier:
        for outcome in source.outcomes:
            if not outcome.lap:
                controls.setdefault(outcome.id, (outcome, source.batch_size))

    quiet = {
        outcome.id: (outcome, source.batch_size)
        for source in stage.saved.steps
        if source.kind is LONG_CONTROL and source.finished
        for outcome in source.outcomes
    }

    def pair(outcome: Outcome) -> Pair | None:
        among = quiet if outcome.padded else controls
        control, batch_size = among.get(outcome.record_id, (outcome, 0))
        return None if control is outcome else Pair(control, outcome, batch_size)

    return pair


def sampled_pairs(stage: StageEvidence, step: Step) -> list[Pair]:
    """Return a sample of the records' last answers, with their controls, where both were answered.

    Numbers can be compared only for the very same prompt, without a lap's tag.
    """
    in_order = sorted(step.outcomes, key=lambda outcome: outcome.lap or 0)
    latest = {
        pair.after.record_id: pair
        for pair in map(pairing(stage, step), in_order)
        if pair and not (pair.after.numbers and pair.before.prompt_chars != pair.after.prompt_chars)
    }
    pairs = [pair for pair in latest.values() if not (pair.before.error or pair.after.error)]
    return sorted(pairs, key=lambda pair: sample_key(pair.after.record_id))[:SAMPLE]


def answers_in(stage: StageEvidence, pairs: Sequence[Pair]) -> tuple[Answers, Answers]:
    """Return the controls and the answers of some pairs."""
    controls = Answers.of(stage, (pair.before for pair in pairs))
    return controls, Answers.of(stage, (pair.after for pair in pairs))


def paired_ramp_steps(stage: StageAhead) -> int:
    """Count the stage's ramp steps that have records which run earlier at a smaller batch size."""
    earlier = [step for each in stage.stages[: stage.number - 1] for step in each.steps]
    return sum(
        any(
            old.batch_size < new.batch_size and old.first < new.last and new.first < old.last
            for old in (*earlier, *stage.plan.steps[:place])
        )
        for place, new in enumerate(stage.plan.steps)
    )


def paired_tests(stage: StageEvidence) -> int:
    """Count the steps of the stage that the gate will pair."""
    others = sum(not kind.in_ramp for kind in stage.planned_kinds)
    return paired_ramp_steps(stage.ahead) + others


def mcnemar_verdict(
    flags: Sequence[tuple[bool, bool]],
    alpha: float,
    *,
    measure: str,
    when: str,
    examples: Iterable[str] = (),
) -> Verdict:
    """Apply the exact one-sided McNemar test to (good before, good after) flags.

    It claims no sensitivity for the format alone, which a ruined answer can still have.
    """
    total = len(flags)
    lost = sum(before and not after for before, after in flags)
    gained = sum(after and not before for before, after in flags)
    before = sum(good for good, _ in flags) / total
    drop = (lost - gained) / total
    p = mcnemar(lost, gained)
    ok = p > alpha
    smallest = detectable_drop(total, gained, alpha)
    about_format = measure == FORMAT_VALIDITY
    visible = smallest is not None and smallest <= before and not about_format
    wrong, right = ("invalid", "valid") if about_format else ("wrong", "right")
    reach = (
        "It says nothing of their content."
        if about_format
        else "So few records could not have shown a drop."
    )
    if smallest and visible:
        reach = f"This test could have seen a drop of {smallest * 100:.1f} points or more."
    change = f"from {units.share(before)} to {units.share(before - drop)}"
    lines = [
        f"{measure} {'went' if ok else 'fell'} {change} {when},"
        f" on the same {units.count(total, 'record')}.",
        f"{lost:,} became {wrong} and {gained:,} became {right}; harmless noise does that with"
        f" p {'< 0.0001' if p < 0.0001 else f'= {p:.2g}'} (the gate fails at {alpha:.2g})."
        f" {reach}",
    ]
    if not ok:
        lines += examples
    doubt = (
        f"That nothing was lost {when}. {measure} went {change}. Noise seldom does"
        " that, but the gate needs more evidence to fail. Run more records."
    )
    return decide(
        ok,
        "\n".join(lines),
        observed=drop,
        limit=smallest if visible else None,
        samples=total,
        unproven=[doubt] if ok and p <= _DOUBTFUL else [],
    )


def no_drop_between(pairs: Sequence[Pair], alpha: float, when: str) -> Verdict:
    """Fail if more answers became wrong than noise explains. ``when`` says what changed."""
    lost = [pair.after for pair in pairs if pair.before.good and not pair.after.good]
    examples = [describe(outcome) for outcome in lost[:_EXAMPLES]]
    if len(lost) > _EXAMPLES:
        examples.append(f"  and {len(lost) - _EXAMPLES:,} more. records.jsonl has every text.")
    return mcnemar_verdict(
        [(pair.before.good, pair.after.good) for pair in pairs],
        alpha,
        measure=measure_of(pairs[0].after.correct is not None),
        when=when,
        examples=examples,
    )


def change_in(step: Step, pairs: Sequence[Pair]) -> str:
    """Say what changed between the controls and the step."""
    if not step.kind.in_ramp:
        return "since their first answers"
    sizes = " or ".join(map(str, sorted({pair.batch_size for pair in pairs})))
    return f"when the batch size went from {sizes} to {step.batch_size}"


def measure_of(has_gold: bool) -> str:
    """Name the share of outcomes that are ``good``."""
    return "Accuracy" if has_gold else FORMAT_VALIDITY


def describe(outcome: Outcome) -> str:
    name = f"  id {one_line(outcome.id, 60)}"
    if outcome.error:
        return f"{name}: {one_line(outcome.error)}"
    if outcome.thinking:
        return f'{name}: cut off while thinking ("...{one_line(outcome.ending)}")'
    expected = f"expected {one_line(outcome.expected, 60)}, " if outcome.expected else ""
    got = one_line(outcome.answer or "no readable answer", 60)
    return f'{name}: {expected}got {got} ("...{one_line(outcome.ending)}")'
