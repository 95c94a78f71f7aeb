"""A run's records in their seeded order, with the prompts and the scorer that go with them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.routes.choices import wants_json
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload import gold
from pytest_batchgpu.workload.bad_rows import LEFT_OUT, BadRows, usable
from pytest_batchgpu.workload.dataset import Dataset
from pytest_batchgpu.workload.models import uses_per_request_models
from pytest_batchgpu.workload.multiple_choice import with_letters_for_gold
from pytest_batchgpu.workload.practice import practice_records
from pytest_batchgpu.workload.prompting import (
    is_answered_by_letter,
    make_prompter,
    template_of,
)
from pytest_batchgpu.workload.prompts import Prompter
from pytest_batchgpu.workload.real_input import RealInput
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Score, Scorer
from pytest_batchgpu.workload.scorers import make_scorer


@dataclass(frozen=True)
class Workload:
    records: Sequence[Record]
    """Shuffled once by the seed. Every sample is a prefix of this order."""
    prompter: Prompter
    scorer: Scorer
    real_input: RealInput | None = None
    notes: Sequence[str] = ()
    """What the user should be told about its rows."""

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    @property
    def has_gold(self) -> bool:
        return self.records[0].answer is not None

    @property
    def own_models(self) -> list[str]:
        """The models that its requests go to, if they choose for themselves."""
        return models_named(self.records) if self.prompter.keeps_model else []

    def request(self, record: Record) -> dict[str, object]:
        """The record's whole request, which ``generate`` takes as a prompt."""
        return self.prompter.body(record)

    def score(self, output: str, record: Record) -> Score:
        return self.scorer.score(output, record)

    def expected(self, record: Record) -> str | None:
        return None if record.answer is None else self.scorer.gold(record.answer)


def load_workload(settings: Settings) -> Workload:
    """Read and check everything, so that a bad record is found before any engine starts."""
    if settings.dataset == "practice":
        wanted = [settings.job.records or 0, settings.study.records or 0]
        records = practice_records(
            max(*wanted, *(s.records for s in settings.stage)), settings.seed
        )
        prompter = _prompter(settings, records)
        for record in records:
            prompter.template.render(record)
        notes: list[str] = []
    else:
        records, prompter, notes = _load_dataset(settings)
        # Sorting by a hash gives the same order in every version of Python and numpy.
        records.sort(key=lambda record: digest([settings.seed, record.id]))
    scorer = make_scorer(
        settings.scorer or _default_scorer(records[0], prompter, settings), settings
    )
    gold.refuse_unusable_answers(records, scorer)
    return Workload(records, prompter, scorer, notes=notes)


def _load_dataset(settings: Settings) -> tuple[list[Record], Prompter, list[str]]:
    """Return the records that can be sent, their prompter, and notes for the user."""
    dataset = Dataset(settings.dataset, settings)
    items = list(dataset)
    if not items:
        raise InputError(f"The dataset {settings.dataset} is empty. Give it at least one record.")
    readable = [each for each in items if isinstance(each, Record)]
    prompter = _prompter(settings, readable) if readable else Prompter()
    bad = BadRows()
    records = list(usable(items, prompter.template.render, bad))
    may_have_commas = dataset.delimiter == ";" and settings.scorer in (None, "numeric", "math")
    if may_have_commas and (witness := gold.first_with_a_decimal_comma(records)):
        records = gold.with_decimal_points(records, witness)
    first = records[0]
    if (
        first.roles.options
        and first.answer
        and is_answered_by_letter(prompter.template.text, settings)
    ):
        records = with_letters_for_gold(records)
    notes = [*dataset.source.notes, *prompter.describe(records[0]), *bad.notes(LEFT_OUT)]
    return records, prompter, notes


def models_named(records: Sequence[Record]) -> list[str]:
    names = ((record.body or {}).get("model") for record in records)
    return sorted({name for name in names if isinstance(name, str)})


def _default_scorer(first: Record, prompter: Prompter, settings: Settings) -> str:
    if is_answered_by_letter(prompter.template.text, settings):
        return "choice"
    if first.answer is None:
        return "exact"
    is_json = first.answer.lstrip().startswith("{") and wants_json(prompter.body(first))
    return "json" if is_json else "numeric"


def digest(values: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(msgspec.json.encode(value, order="sorted") + b"\n")
    return hashed.hexdigest()[:16]


def _prompter(settings: Settings, records: Sequence[Record]) -> Prompter:
    if records[0].body is not None and settings.prompt != type(settings.prompt)():
        raise InputError(
            f"{settings.dataset} holds whole requests, which are sent as they are."
            " Remove the [prompt] settings."
        )
    template = template_of(settings, records[0].roles, lambda: records[0].answer)
    prompter = make_prompter(settings, template, records)
    prompter.template.check(records[0], settings.data.prompt_field)
    return replace(prompter, keeps_model=uses_per_request_models(models_named(records), settings))
