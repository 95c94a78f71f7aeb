"""What a job was asked to do: its settings and requests, checked before anything is written."""

from __future__ import annotations

import os
from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from pytest_batchgpu.engines.abilities import Abilities
from pytest_batchgpu.engines.factory import with_an_engine
from pytest_batchgpu.engines.listing import with_a_listed_model
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import place
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.night.columns import Columns
from pytest_batchgpu.night.input import BatchInput, Entry
from pytest_batchgpu.night.journal import first_id_in, holds_lines_as_they_are
from pytest_batchgpu.night.layout import Layout
from pytest_batchgpu.night.options import REDO_ALL, JobOptions
from pytest_batchgpu.night.recipe import SCHEMA, Memo
from pytest_batchgpu.night.sources import Built, Lines, Source, is_a_batch_file
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.sources import load_settings
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.keys import TAG
from pytest_batchgpu.workload.models import uses_per_request_models, with_one_of
from pytest_batchgpu.workload.row_check import RowCheck
from pytest_batchgpu.workload.scorers import reader_of

if TYPE_CHECKING:
    from pytest_batchgpu.night.rehearsal import Rehearsal


class JobSpec:
    """Joins the options, the settings and any rehearsal, and reads the whole input once.

    Whatever can refuse a job without its engine or its journal does so here.
    """

    def __init__(self, options: JobOptions) -> None:
        self.notes: list[str] = []
        """What the user should be told at the start."""
        self.rehearsal: Rehearsal | None = None
        if options.rehearsal:
            from pytest_batchgpu.night import rehearsal  # The checks are slow to import.

            self.rehearsal = rehearsal.Rehearsal(options.rehearsal)
        settings = _settings(options, self.rehearsal)
        largest = max(stage.batch_size for stage in settings.stage)
        rehearsed = self.rehearsal and self.rehearsal.batch_size
        self.batch_size: int = options.batch_size or rehearsed or largest

        path = place(options.input)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not a regular file. Save the requests in one.")
        is_batch = settings.data.prompt_field is None and is_a_batch_file(path)
        self.layout = Layout(options.output, options.state)
        is_table = self.layout.wants_a_table(from_a_batch_file=is_batch)
        self.columns = Columns(settings.output_prefix) if is_table else None
        self.journal_path = self.layout.journal(path, table=is_table)
        self.lengths = array("I")
        """Of the prompts, if there is a rehearsal to forecast from."""
        self._abilities = Abilities(settings)
        has_gold = self.rehearsal.run.has_gold if self.rehearsal else None
        self.check = RowCheck.of(settings, has_gold=has_gold)
        self.notes += self.check.notes
        self.scratch = (
            self.journal_path.parent if os.access(self.journal_path.parent, os.W_OK) else None
        )
        """Where to keep what does not fit in memory. The system's own folder may be in memory."""
        self.batch = BatchInput(
            self._source(options, settings, is_batch),
            self._visit,
            folder=self.scratch,
            keeps_records=self.check.scorer is not None,
        )
        self.notes += self.batch.bad_rows.notes("Each gets an error in the output:")
        models = self.batch.models
        self.own_models: Collection[str] = (
            models if uses_per_request_models(models, settings) else ()
        )
        if not options.dry_run:
            settings = with_a_listed_model(models, settings)
        self.settings = _with_a_model(settings, models, self.own_models)
        self.scorer = settings.scorer or (self.rehearsal and self.rehearsal.scorer) or None
        self.read = reader_of(self.scorer, settings.scoring)
        if self.rehearsal:  # Before the load, which can take minutes.
            self.rehearsal.refuse_other_models(
                [*self.own_models, *filter(None, [self.settings.model])]
            )
            self.rehearsal.refuse_other_requests(self.settings, self.batch)

    def _source(self, options: JobOptions, settings: Settings, is_batch: bool) -> Source:
        sends_one = settings.scoring.schema and settings.scoring.send_schema
        if sends_one and options.redo != REDO_ALL and self._began_without_a_schema():
            self.notes.append("This job began without sending its schema. --redo all sends it.")
            settings = settings.without_sending_the_schema()
        shapes = settings.max_tokens or settings.sampling or settings.scoring.schema
        shaped = options.config or self.rehearsal or shapes
        may_go_on = is_batch and options.redo != REDO_ALL and not settings.sampling
        if shaped and may_go_on and holds_lines_as_they_are(self.journal_path):
            self.notes.append("This job began with its lines as they are, and goes on with those.")
            shaped = False
        if is_batch and not shaped:
            return Lines(place(options.input), settings.max_tokens or 0)
        rehearsed = self.rehearsal.run.template if self.rehearsal else None
        source = Built.of(options.input, settings, settings.prompt.template or rehearsed)
        self.notes += source.notes
        return source

    def _began_without_a_schema(self) -> bool:
        if (first := first_id_in(self.journal_path)) is None:
            return False
        recipe = Memo.read(self.layout.beside("recipe")).recipe
        return SCHEMA not in recipe.parts if recipe else not first.startswith(TAG)

    def _visit(self, row: Row, entry: Entry | None) -> None:
        if self.columns:
            self.columns.check(row, entry.body if entry else {})
        if entry:
            self._abilities.check(entry.path, entry.body, row.where)
            if self.rehearsal:
                self.lengths.append(prompt_length(entry.body))


def _settings(options: JobOptions, rehearsal: Rehearsal | None) -> Settings:
    named: dict[str, object] = {"model": options.model, "engine": options.engine}
    if options.url:
        named["url"] = options.url[0] if len(options.url) == 1 else list(options.url)
    base = rehearsal.run.settings if rehearsal else None
    settings = load_settings(options.config, named, options.assignments, base=base)
    for name in ("url", "engine_command", "engine_args", "sampling", "extensions"):
        value = getattr(settings, name)
        if base and value == getattr(base, name) and b"***" in msgspec.json.encode(value):
            raise InputError(
                f"The rehearsal saved {name} without its secret. Give that setting again, with"
                " --config or --set."
            )
    return with_an_engine(settings)


def _with_a_model(settings: Settings, named: Collection[str], own: Collection[str]) -> Settings:
    if settings.url or settings.engine_command:
        return with_one_of(own, settings)
    if settings.model is None and len(named) > 1:
        raise InputError(
            f"The input names several models ({abbreviate(sorted(named))}), and this engine"
            " loads one. Give --url a server that has them all, or choose one with --model."
        )
    model = settings.model or next(iter(named), None)
    if model is None:
        raise InputError("Neither the input nor the options name a model. Pass --model or --url.")
    return structs.replace(settings, model=model)
