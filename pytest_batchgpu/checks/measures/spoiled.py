"""Judges answers by their text alone: no more are spoiled than their controls were."""

from collections.abc import Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.analysis.texts import Comparison
from pytest_batchgpu.checks.measures.definition import Flag, Measure, Terms, share_of_swaps_seen
from pytest_batchgpu.checks.verdicts import decide
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.stats import at_least, detectable_drop, mcnemar
from pytest_batchgpu.text import one_line

_EXAMPLES = 3
_HEALTHY_RATE = 0.002
"""The share of answers that a healthy engine may seem to have given to the wrong record."""
_MANY_SPOILED_CONTROLS = 0.04


def _none_spoiled(pairs: Sequence[TextPair], terms: Terms) -> Iterator[Verdict]:
    """Fail if more answers became spoiled than noise explains, by McNemar's test.

    Misplaced answers are also counted alone, because the controls can have that fault too.
    The verdict's ``limit`` is the least share of swapped answers that it could have seen.
    """
    comparison = Comparison(pairs, may_change_style=not terms.same_model)
    findings = comparison.findings()
    lost = [each for each in findings if each.after_fault and not each.before_fault]
    gained = sum(bool(each.before_fault and not each.after_fault) for each in findings)
    total = len(findings)
    changed = sum(each.pair.before != each.pair.after for each in findings)
    misplaced = sum(each.misplaced for each in findings)
    observed = max(len(lost) - gained, misplaced) / total
    p = min(mcnemar(len(lost), gained), at_least(misplaced, total, _HEALTHY_RATE))
    ok = p > terms.alpha / 2 or observed <= terms.allowed
    least = detectable_drop(total, gained, terms.alpha / 2)
    seen = share_of_swaps_seen(pairs, comparison.fault_in)
    visible = None
    if least and max(least, terms.allowed) <= seen:
        visible = max(least, terms.allowed) / seen
    lines = [
        f"By their text, {changed:,} of {units.count(total, 'answer')} changed {terms.when}."
        f" {len(lost):,} became spoiled, and {gained:,} stopped being so."
    ]
    if not ok:
        if misplaced:
            lines[0] += f" {misplaced:,} answer another record's prompt."
        lines[0] += " That is more than harmless rewording explains."
        lines += [
            f"  id {one_line(each.pair.id, 60)} is {one_line(str(each.after_fault))}:"
            f' "{one_line(each.pair.after, 120)}", and was "{one_line(each.pair.before, 120)}"'
            for each in sorted(lost, key=lambda each: each.likeness)[:_EXAMPLES]
        ]
    elif visible:
        lines[0] += f" This could have seen {units.share(visible)} of them swapped."
    verdict = decide(ok, "\n".join(lines), observed=observed, limit=visible, samples=total)
    if ok and min(len(lost), gained) > max(_EXAMPLES, _MANY_SPOILED_CONTROLS * total):
        verdict.unproven.append(
            f"That the answers are sound: {len(lost):,} of {total:,} look spoiled {terms.when},"
            f" and so do {gained:,} of their controls."
            " Sampling does that, and so does a fault in both."
        )
    yield verdict


def _flag_for(controls: Sequence[TextPair], _healthy: Sequence[TextPair]) -> Flag:
    return Comparison(controls).fault_in


SPOILED = Measure(judge=_none_spoiled, flag_for=_flag_for)
