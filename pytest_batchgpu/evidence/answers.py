"""A set of answers, in one form whichever run, baseline or probe it is from."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pytest_batchgpu.evidence.baseline import Baseline, BaselineStage
from pytest_batchgpu.evidence.margins import SAMPLE, sample_key
from pytest_batchgpu.evidence.probe import KEPT_CHARS, Probe
from pytest_batchgpu.evidence.records import read_json_lines
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Outcome, Transcript
from pytest_batchgpu.plan.steps import MAIN


class TextPair(NamedTuple):
    """One record's two answers."""

    id: str
    prompt: str
    before: str
    """The control."""
    after: str
    model: str | None = None
    """The one that was asked, in a run whose requests choose their own."""

    @property
    def asked(self) -> str:
        """What tells its prompt from the others. A probe keeps no prompts."""
        return self.prompt or self.id


@dataclass(frozen=True)
class Answers:
    """One answer for each of some records. Failed requests are left out.

    A long run's texts need not fit in memory, so they stay on disk until ``beside`` reads those of
    a sample.
    """

    outcomes: Mapping[str, Outcome]
    """By the record's id."""
    read: Callable[[list[Outcome]], list[Transcript]]
    max_chars: int | None = None
    """How much of each text was kept, if not all."""

    @classmethod
    def of(cls, stage: StageEvidence, outcomes: Iterable[Outcome]) -> Self:
        answered = {each.record_id: each for each in outcomes if each.error is None}
        return cls(answered, stage.transcripts)

    @classmethod
    def of_transcripts(cls, lines: Iterable[Transcript], max_chars: int | None = None) -> Self:
        by_id = {line.id: line for line in lines}
        return cls(by_id, lambda outcomes: [by_id[each.id] for each in outcomes], max_chars)

    @classmethod
    def of_probe(cls, probe: Probe | None, more: Mapping[str, str] | None = None) -> Self:
        """``more`` has the texts of other records of the probe's run, by id."""
        texts = {**(more or {}), **(probe.answer_texts if probe else {})}
        lines = (
            Transcript(stage=1, step=MAIN.name, id=id_, correct=None, text=text)
            for id_, text in texts.items()
        )
        return cls.of_transcripts(lines, KEPT_CHARS)

    @classmethod
    def of_baseline(cls, run: Baseline, stage: BaselineStage) -> Self:
        """Return a sample of a main step's answers. A baseline without its folder has none."""
        file = Path(run.name) / "records.jsonl"
        lines = read_json_lines(file, Transcript) if file.is_file() else ()
        wanted = (t for t in lines if (t.stage, t.step, t.error) == (stage.stage, MAIN.name, None))
        return cls.of_transcripts(
            heapq.nsmallest(SAMPLE, wanted, key=lambda line: sample_key(line.id))
        )

    @property
    def hide_thoughts(self) -> bool:
        """Whether some have more tokens than their text can hold."""
        texts = (each for each in self.outcomes.values() if not each.numbers)
        return any(each.output_length > each.output_chars + 4 for each in texts)

    def shared_with(self, other: "Answers") -> list[str]:
        """Return a sample of the records that both have. It is the same sample every time."""
        shared = (id_ for id_ in self.outcomes if id_ in other.outcomes)
        return heapq.nsmallest(SAMPLE, shared, key=sample_key)

    def beside(self, control: "Answers") -> list[TextPair]:
        """Return the texts of the shared records, each with its control's."""
        ids = self.shared_with(control)
        olds = control.read([control.outcomes[id_] for id_ in ids])
        news = self.read([self.outcomes[id_] for id_ in ids])
        return [
            TextPair(
                new.id,
                old.prompt or new.prompt or "",
                old.text,
                new.text[: control.max_chars],
                new.asked_model,
            )
            for old, new in zip(olds, news, strict=True)
        ]
