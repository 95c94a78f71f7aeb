"""Makes a run's probe, and has its engine score the baseline's."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.engines.protocol import TokenScore
from pytest_batchgpu.engines.workers.weights import shape_of
from pytest_batchgpu.evidence.margins import CLIP, SAMPLE, sample_key
from pytest_batchgpu.evidence.probe import SCORED_ANSWERS, Probe, ProbeAnswer, shortened
from pytest_batchgpu.evidence.reader import read_baseline
from pytest_batchgpu.evidence.run import FORMAT, Run
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.rig.handle import EngineHandle
from pytest_batchgpu.stages.kept_tokens import Kept
from pytest_batchgpu.stages.token_scores import StageScorer
from pytest_batchgpu.workload.workload import digest

_TEXTS = 64
_SHORT_CHARS = 300
_TOKENS = 2000
_NOT_A_LETTER = re.compile(r"<[^<>]*>|[^A-Za-z0-9]")
"""Engines differ in how they show special tokens, spaces and parts of a character."""


def make_probe(
    stage: StageEvidence, scorer: StageScorer, sample: Sequence[Kept], texts: dict[str, str]
) -> Probe:
    """Take the probe from the main step. Any answer will do for it, greedy or not."""
    outcomes = sorted(stage.main.answered, key=lambda outcome: sample_key(outcome.id))[:_TEXTS]
    answers = {
        t.id: ProbeAnswer(id=t.id, text=shortened(t.text)) for t in stage.transcripts(outcomes)
    }
    scored = [each for each in sample if each.outcome.id in answers][:SCORED_ANSWERS]
    for each in scored:
        if scores := scorer.spelled(each, _TOKENS // len(scored)):
            answer = answers[each.outcome.id]
            answer.token_ids = list(each.ids.output[: len(scores)])
            answer.margins = [round(score.margin, 4) for score in scores]
            answer.spelling = _spelling(scores)
            for at, place in enumerate(each.tokens.drawn[: len(scores)]):
                if not place.is_likeliest:  # A draw or a penalty chose it, so it shows no noise.
                    answer.margins[at] = max(answer.margins[at], CLIP)
    fingerprint = stage.run.fingerprint
    shape = shape_of(str(fingerprint.model), fingerprint.revision) if scored else None
    return Probe(format=FORMAT, answers=list(answers.values()), shape=shape, texts=texts)


def add_short_answers(probe: Probe, stage: StageEvidence) -> None:
    """Keep the stage's answers that are short, for the records that the probe lacks."""
    known = probe.answer_texts
    short = [o for o in stage.main.answered if o.output_chars <= _SHORT_CHARS and o.id not in known]
    if 2 * len(short) >= len(stage.main.ids) - len(known) and short:
        chosen = sorted(short, key=lambda each: sample_key(each.id))[: max(0, SAMPLE - len(known))]
        more = {each.id: each.text for each in stage.transcripts(chosen)}
        probe.short_answers = {**(probe.short_answers or {}), **more}


def score_the_baselines_probe(run: Run, engine: EngineHandle, sample: Sequence[Kept]) -> None:
    """Score the old answers after this run's prompts, so that a new chat template shows too."""
    old = run.baseline
    probe = run.baseline_probe
    if run.tuning and run.tuning.reference:
        old = read_baseline(Path(run.tuning.reference))
    if not (old and probe and run.probe):
        return
    same_shape = probe.shape is not None and probe.shape == run.probe.shape
    if not (same_shape or old.fingerprint.model == run.fingerprint.model):
        return
    ours = {each.outcome.id: each for each in sample}
    answers = [answer for answer in probe.answers if answer.token_ids and answer.id in ours]
    for answer in answers:
        [scores] = engine.score([structs.replace(ours[answer.id].ids, output=answer.token_ids)])
        if scores and _spelling(scores) == answer.spelling:
            run.probe_margins[answer.id] = [round(score.margin, 4) for score in scores]
    if len(run.probe_margins) < len(answers) / 2:  # It has another tokenizer.
        run.probe_margins.clear()


def _spelling(scores: Sequence[TokenScore]) -> str:
    return digest([len(scores), "".join(_NOT_A_LETTER.sub("", score.word) for score in scores)])
