"""Measures a fall in a share of answers, such as the right ones, since their controls."""

from collections.abc import Iterable, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.findings import Finding
from pytest_batchgpu.checks.pairs import Pair, describe
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP
from pytest_batchgpu.evidence.verdict import Want

ACCURACY = "Accuracy"
FORMAT_VALIDITY = "Format validity"
WHOLE_ANSWERS = "The share of whole answers"
_LOST_SHOWN = 5
_WORDS = {
    ACCURACY: ("wrong", "right"),
    FORMAT_VALIDITY: ("invalid", "valid"),
    WHOLE_ANSWERS: ("cut off", "whole"),
}

Flags = tuple[str, bool, bool]
"""A record's id, and whether its control and its answer are good."""


def drop_in(
    flags: Sequence[Flags],
    *,
    share_name: str,
    when: str,
    examples: Iterable[str] = (),
    bounded: bool = False,
    wants: Want | None = None,
) -> Finding:
    """With ``bounded``, a pass states a bound on a drop in accuracy."""
    harm = Harm.paired((id_, before - after) for id_, before, after in flags)
    was = Harm.paired((id_, before) for id_, before, _ in flags).mean
    now = max(0, was - harm.mean)
    lost = sum(before > after for _, before, after in flags)
    gained = sum(before < after for _, before, after in flags)
    wrong, right = _WORDS.get(share_name, ("bad", "good"))
    again = f" ({len(flags):,} answers)" if len(flags) > harm.records else ""
    summary = (
        f"{share_name} {'fell' if now < was else 'went'} from {units.share(was)} to"
        f" {units.share(now)} {when}, on the same {units.count(harm.records, 'record')}{again}."
        f" {lost:,} became {wrong} and {gained:,} became {right}."
    )
    if share_name == FORMAT_VALIDITY:
        summary += " That says nothing of their content."
    return Finding(
        harm=harm,
        summary=summary,
        details=list(examples),
        margin=ACCURACY_DROP if share_name == ACCURACY else None,
        is_claimed=bounded,
        wants=wants,
    )


def drop_between(pairs: Sequence[Pair], when: str, *, bounded: bool = False) -> Finding:
    """Measure how many more answers became wrong than right. ``when`` says what changed."""
    lost = [pair.after for pair in pairs if pair.before.good and not pair.after.good]
    examples = [describe(outcome) for outcome in lost[:_LOST_SHOWN]]
    if len(lost) > _LOST_SHOWN:
        examples.append(f"  and {len(lost) - _LOST_SHOWN:,} more. records.jsonl has every text.")
    return drop_in(
        [(pair.after.record_id, pair.before.good, pair.after.good) for pair in pairs],
        share_name=share_name_of(pairs[0].after.correct is not None),
        when=when,
        examples=examples,
        bounded=bounded,
        wants="pairs" if bounded else None,
    )


def share_name_of(has_gold: bool) -> str:
    """Name the share of outcomes that are ``good``."""
    return ACCURACY if has_gold else FORMAT_VALIDITY
