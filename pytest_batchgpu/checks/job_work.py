"""Judges the answers that the user's job saved: against the floor, and beside the stage's."""

from collections.abc import Iterator

from pytest_batchgpu import units
from pytest_batchgpu.analysis.flaws import LABEL_CHARS
from pytest_batchgpu.analysis.harm import Harm
from pytest_batchgpu.checks.drops import ACCURACY, FORMAT_VALIDITY, drop_in
from pytest_batchgpu.checks.findings import EXAMPLES, Finding, Part
from pytest_batchgpu.checks.gates.accuracy import floor_in
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.shares import is_judged_exactly
from pytest_batchgpu.checks.verdicts import skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.trials import SavedAnswer, Work
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.text import one_line

_WHEN = "from the stage to the job"


def judge_work(stage: StageEvidence, work: Work) -> Verdict:
    checks = _with_gold if stage.run.has_gold else _without_gold
    nothing = "That the job's own answers are right: none could be scored. Set job.answer_field."
    parts = [*checks(stage, work)] or [skipped("Its answers were not scored.", nothing)]
    verdict = Judge.of(stage)(parts)
    if work.field is None and work.answers and stage.run.has_gold:
        verdict.unproven.append(
            "That the job saves the right value: the engine's answers to it were scored, as no"
            " column could be. Set job.answer_field, or a scorer that reads what it saves."
        )
    if work.differences:
        lines = ["Its requests differ from the stage's:", *(f"  {d}" for d in work.differences)]
        verdict.message += "\n" + "\n".join(lines)
    return verdict


def above_the_floor(work: Work, floor: float, *, exact: bool) -> Finding:
    total = len(work.answers)
    right = sum(bool(each.correct) for each in work.answers)
    share = right / total
    whose = f"saved ({one_line(work.field, 60)})" if work.field else "got from the engine"
    side = "which reaches" if share >= floor else "below"
    message = (
        f"Of the answers that the job {whose}, {units.share(share)} are right ({right:,} of"
        f" {total:,}), {side} the floor of {units.share(floor)}."
    )
    claim = f"That the job's answers reach the floor. {message}"
    return Finding(
        harm=Harm.among(total - right, total),
        tolerance=1 - floor,
        summary=message,
        details=_examples([each for each in work.answers if not each.correct]),
        is_limit=True,
        is_past_limit=exact and share < floor,
        unproven=[claim] if share < floor else [],
    )


def _with_gold(stage: StageEvidence, work: Work) -> Iterator[Part]:
    if not work.answers:
        return
    main = stage.main
    exact = is_judged_exactly(stage, main) and len(work.answers) >= len(main.ids)
    yield above_the_floor(work, floor_in(stage.limits), exact=exact)
    before = {outcome.id: bool(outcome.correct) for outcome in main.answered}
    if flags := [(a.id, before[a.id], bool(a.correct)) for a in work.answers if a.id in before]:
        yield drop_in(flags, share_name=ACCURACY, when=_WHEN)


def _without_gold(stage: StageEvidence, work: Work) -> Iterator[Part]:
    """Compare the replies' format with the stage's, and any labels with its labels."""
    before = {each.id: each for each in stage.main.answered}
    replies = [reply for reply in work.replies if reply.id in before]
    if not replies:
        return
    flags = [(reply.id, before[reply.id].good, reply.readable) for reply in replies]
    yield drop_in(flags, share_name=FORMAT_VALIDITY, when=_WHEN)
    labels = {id_: each.ending for id_, each in before.items() if each.output_chars <= LABEL_CHARS}
    are_labels = len(labels) > len(before) / 2 and len({*labels.values()}) <= len(labels) / 3
    if are_labels and stage.run.fingerprint.is_greedy:
        saved = {each.id: each.text for each in work.answers}
        paired = [reply for reply in replies if reply.id in labels]
        others = [
            reply
            for reply in paired
            if not any(_is_like(labels[reply.id], t) for t in (reply.text, saved.get(reply.id, "")))
        ]
        same = len(paired) - len(others)
        message = f"{same:,} of the job's {len(paired):,} answers have the stage's label."
        harm = Harm.among(len(others), len(paired))
        yield Finding(harm=harm, tolerance=1 / 2, summary=message, details=_examples(others))


def _is_like(label: str, text: str) -> bool:
    """Whether one is the other with a word or two more, as "Category: billing" is "billing"."""
    one, other = ({word.strip(".,:\"'*") for word in t.casefold().split()} for t in (label, text))
    return bool(one and other) and (one <= other or other <= one) and len(one ^ other) <= 2


def _examples(answers: list[SavedAnswer]) -> list[str]:
    return [f'  id {one_line(a.id, 60)}: "{one_line(a.text)}"' for a in answers[:EXAMPLES]]
