"""The answers that the HTML report shows, with their texts from records.jsonl."""

from collections.abc import Collection, Iterator
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from pytest_batchgpu.analysis.texts import Comparison
from pytest_batchgpu.checks.pairs import answers_in, pair_up, sampled_pairs
from pytest_batchgpu.errors import InputError, NoEvidence
from pytest_batchgpu.evidence.margins import sample_key
from pytest_batchgpu.evidence.records import Key, read_transcripts
from pytest_batchgpu.evidence.run import Run
from pytest_batchgpu.evidence.stage import StageEvidence, answered_stages
from pytest_batchgpu.evidence.steps import Outcome, Transcript
from pytest_batchgpu.evidence.summary import summary_of
from pytest_batchgpu.plan.steps import MAIN

MAX_SHOWN = 400
_MOST_CHANGED = 12
_EXAMPLES = 5
_MAX_CHARS = 1500


class Change(NamedTuple):
    after: Outcome
    what: str
    """What became of it."""
    before_label: str
    before_text: str
    after_label: str
    after_text: str


class _Found(NamedTuple):
    after: Outcome
    batch_size: int
    before: Key
    before_label: str
    in_baseline: bool


def changed_answers(run: Run, folder: Path) -> tuple[list[Change], int]:
    """Return the changes to show, and how many there are. Losses and later stages come first."""
    found = sorted(_find(run), key=lambda each: (each.after.good, -each.after.stage))
    shown = found[:MAX_SHOWN]
    wanted = [each.after.key for each in shown] + [
        each.before for each in shown if not each.in_baseline
    ]
    texts = _texts(folder, set(wanted))
    old_texts = {}
    if run.baseline:
        old_texts = _texts(
            Path(run.baseline.name), {each.before for each in shown if each.in_baseline}
        )
    changes = [
        Change(
            each.after,
            _became(each.after),
            each.before_label,
            (old_texts if each.in_baseline else texts).get(each.before, "(its text was not kept)"),
            f"stage {each.after.stage} {each.after.step}, batch {each.batch_size}",
            texts.get(each.after.key, ""),
        )
        for each in shown
    ]
    return changes, len(found)


def most_changed_answers(run: Run, folder: Path) -> list[Change]:
    """Return the answers that are least like their controls. Spoiled ones come first."""
    try:
        found = [
            each
            for saved in run.stages
            for each in _reworded(StageEvidence(run, saved.number, folder))
        ]
    except NoEvidence:
        return []
    return [change for _, change in sorted(found, key=itemgetter(0))[:_MOST_CHANGED]]


def some_answers(run: Run, folder: Path) -> list[Transcript]:
    """Return a few of the last main step's answers, with their prompts. Flawed ones come first."""
    stages = answered_stages(run, folder)
    texts = [each for stage in stages[-1:] for each in stage.main.answered if not each.numbers]
    texts.sort(key=lambda each: (not (each.marks and each.marks.flaw), sample_key(each.id)))
    try:
        found = stages[-1].transcripts(texts[:_EXAMPLES]) if texts else []
    except NoEvidence:
        return []
    return [
        structs.replace(each, prompt=_shortened(each.prompt or ""), text=_shortened(each.text))
        for each in found
    ]


def _reworded(stage: StageEvidence) -> Iterator[tuple[tuple[bool, float], Change]]:
    for step in stage.saved.steps:
        pairs = [pair for pair in sampled_pairs(stage, step) if not pair.before.numbers]
        if all(before.text_hash == after.text_hash for before, after, _ in pairs):
            continue
        controls, answers = answers_in(stage, pairs)
        twins = Comparison(answers.beside(controls)).twins()
        for (before, after, size), (pair, likeness, _, fault, _) in zip(pairs, twins, strict=True):
            if pair.before != pair.after:
                yield (
                    (not fault, likeness),
                    Change(
                        after,
                        f"is {fault}" if fault else f"is {likeness:.0%} like its control",
                        f"stage {before.stage} {before.step}, batch {size}",
                        _shortened(pair.before),
                        f"stage {after.stage} {after.step}, batch {step.batch_size}",
                        _shortened(pair.after),
                    ),
                )


def _became(after: Outcome) -> str:
    if after.correct is None:
        return f"became {'valid' if after.good else 'invalid'}"
    became = f"became {'right' if after.good else 'wrong'}"
    return f"{became}: expected {after.expected}, got {after.answer or 'no answer'}"


def _find(run: Run) -> Iterator[_Found]:
    for saved in run.stages:
        stage = StageEvidence(run, saved.number)
        for step in saved.steps:
            for before, after, size in pair_up(stage, step):
                if before.good != after.good:
                    label = f"stage {before.stage} {before.step}, batch {size}"
                    yield _Found(after, step.batch_size, before.key, label, False)
            compared = run.baseline and step.kind is MAIN and step.finished
            if compared and run.baseline and (old := run.baseline.counterpart(summary_of(stage))):
                flags = dict(zip(step.ids, old.good, strict=True))
                for after in step.outcomes:
                    if (flags.get(after.id) == "1") != after.good:
                        yield _Found(
                            after,
                            step.batch_size,
                            (old.stage, MAIN.name, after.id),
                            "the baseline",
                            True,
                        )


def _texts(folder: Path, wanted: Collection[Key]) -> dict[Key, str]:
    try:
        found = read_transcripts(folder, wanted)
    except InputError:  # A committed baseline has no texts.
        return {}
    return {key: _shortened(line.error or line.text) for key, line in found.items()}


def _shortened(text: str) -> str:
    half = _MAX_CHARS // 2
    return text if len(text) <= _MAX_CHARS else f"{text[:half]} [...] {text[-half:]}"
