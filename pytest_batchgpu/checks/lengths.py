"""Compares the length of answers with that of their controls."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.findings import Finding, Part
from pytest_batchgpu.checks.pairs import Pair, pair_up, pairing
from pytest_batchgpu.checks.stretches import in_stretches
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Step

_SAME_RECORDS = "the same records at their smallest batch size"
Pairing = Callable[[Outcome], Pair | None]


def as_long_as_before(stage: StageEvidence, step: Step) -> Iterator[Part]:
    """Apply ``max_length_change`` to the whole step, and to a soak's stretches."""
    band = stage.limits.max_length_change
    if pairs := [pair for pair in pair_up(stage, step) if pair.is_answered]:
        # Answers that were chosen for being long are expected to come back nearer the usual length.
        usual = _mean_length(stage.main.answered) if step.kind.hard_records else None
        yield _change_of_length(pairs, band, _SAME_RECORDS, usual=usual)
    if step.kind.repeats_records:
        pair = pairing(stage, step)
        yield from _in_stretches(step, pair, band, _SAME_RECORDS)
        yield from _in_stretches(step, _halves(step, pair), band, "earlier records")


def _in_stretches(step: Step, pair: Pairing, band: float, controls: str) -> Iterator[Finding]:
    def answered(outcome: Outcome) -> Pair | None:
        return found if (found := pair(outcome)) and found.is_answered else None

    def find(pairs: list[Pair], when: str) -> Finding | None:
        change = _change_of_length(pairs, band, controls, when=f" {when}")
        return change if isinstance(change, Finding) else None

    return in_stretches(step, answered, find)


def _halves(step: Step, pair: Pairing) -> Pairing:
    """Pair the second half of the answers that have no control with the first half.

    They are different records, but in a shuffled order, so their lengths differ only by chance.
    """
    by_id = {outcome.id: outcome for outcome in step.outcomes if pair(outcome) is None}
    alone = [by_id[id_] for id_ in step.ids if id_ in by_id]
    half = len(alone) // 2
    pairs = {b.id: Pair(a, b, step.batch_size) for a, b in zip(alone, alone[-half:], strict=False)}
    return lambda outcome: pairs.get(outcome.id)


def _mean_length(outcomes: Iterable[Outcome]) -> float:
    return statistics.fmean([outcome.output_chars for outcome in outcomes] or [0])


def _change_of_length(
    pairs: Sequence[Pair], band: float, controls: str, *, when: str = "", usual: float | None = None
) -> Part:
    before = _mean_length(pair.before for pair in pairs)
    after = _mean_length(pair.after for pair in pairs)
    change = (after - before) / max(before, 1)
    in_band = min(before, usual or before) * (1 - band) <= after <= before * (1 + band)
    summary = (
        f"Mean output length is {after:,.0f} characters{when}, and was {before:,.0f} for"
        f" {controls}: {change:+.1%},"
        f" {'within' if in_band else 'outside'} gates.max_length_change = {units.share(band)}."
    )
    if in_band:
        return decide(True, summary, observed=abs(change), limit=band, samples=len(pairs))

    def shift(pair: Pair) -> float:
        """As a share of the longer text, so that one runaway answer cannot decide the mean."""
        old, new = pair.before.output_chars, pair.after.output_chars
        return (new - old if change > 0 else old - new) / max(old, new, 1)

    harm = Harm.paired((pair.after.record_id, shift(pair)) for pair in pairs)
    return Finding(
        harm=harm,
        summary=summary,
        looks=2,
        wants="pairs",
        observed=abs(change),
        limit=band,
        unproven=[] if when else [f"That the answers keep their length: {summary}"],
    )
