"""Measures answers by their text alone: whether more are spoiled than their controls were."""

import itertools
from collections.abc import Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.analysis.census import A_FEW
from pytest_batchgpu.analysis.harm import RARE, Harm
from pytest_batchgpu.analysis.texts import Comparison, Twins
from pytest_batchgpu.checks.findings import EXAMPLES, Finding
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms
from pytest_batchgpu.checks.measures.labels import say_the_same
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.text import one_line

_MANY_SPOILED_CONTROLS = 0.04
_TRIAL_SWAPS = 50


def _spoiled(pairs: Sequence[TextPair], terms: Terms) -> Iterator[Finding]:
    """Misplaced answers are also counted alone, because the controls can have that fault too."""
    comparison = Comparison(pairs, may_change_style=not terms.same_model)
    twins = comparison.twins()
    total = len(twins)
    lost = [each for each in twins if each.after_fault and not each.before_fault]
    gained = sum(bool(each.before_fault and not each.after_fault) for each in twins)
    changed = sum(pair.before != pair.after for pair in pairs)
    harm = Harm({1: len(lost), -1: gained, 0: total - len(lost) - gained}, is_paired=True)
    # The rules miss some swaps. An answer that is the same as its control is surely not one.
    seen = share_of_swaps_seen(pairs, comparison.fault_in, _TRIAL_SWAPS)
    bound = min(harm.most() / seen if seen else 1, Harm.among(changed, total).most())
    doubt = (
        f"That the answers are sound: {len(lost):,} of {total:,} look spoiled {terms.when}, and so"
        f" do {gained:,} of their controls. Sampling does that, and so does a fault in both."
    )
    is_doubtful = min(len(lost), gained) > max(A_FEW, _MANY_SPOILED_CONTROLS * total)
    yield terms.of_bad_records(
        Finding(
            harm=harm,
            summary=(
                f"By their text, {changed:,} of {units.count(total, 'answer')} changed"
                f" {terms.when}. {len(lost):,} became spoiled, and {gained:,} stopped being so."
            ),
            details=_examples(lost),
            wider_bound=bound,
            unproven=[doubt] if is_doubtful else [],
        )
    )
    if misplaced := [each for each in twins if each.misplaced]:
        yield terms.of_bad_records(
            Finding(
                harm=Harm.among(len(misplaced), total),
                tolerance=RARE,
                summary=f"{len(misplaced):,} of {total:,} answer another record's prompt.",
                details=_examples(misplaced),
            )
        )


def share_of_swaps_seen(pairs: Sequence[TextPair], flag: Flag, most: int | None = None) -> float:
    """Give each record its neighbour's answer, and return the share that is flagged.

    A neighbour with the same answer does no harm, so it does not count.
    """
    swapped = (pair._replace(after=pairs[place - 1].after) for place, pair in enumerate(pairs))
    harmful = (pair for pair in swapped if not say_the_same(pair.before, pair.after))
    flags = [bool(flag(pair)) for pair in itertools.islice(harmful, most)]
    return sum(flags) / len(flags) if flags else 1.0


def _examples(spoiled: list[Twins]) -> list[str]:
    return [
        f"  id {one_line(each.pair.id, 60)} is {one_line(each.after_fault or 'misplaced')}:"
        f' "{one_line(each.pair.after, 120)}", and was "{one_line(each.pair.before, 120)}"'
        for each in sorted(spoiled, key=lambda each: each.likeness)[:EXAMPLES]
    ]


def _flag_for(controls: Sequence[TextPair], _healthy: Sequence[TextPair]) -> Flag:
    return Comparison(controls).fault_in


SPOILED = Measure(judge=_spoiled, flag_for=_flag_for)
