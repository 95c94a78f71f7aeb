"""What a job was asked to do: its settings and requests, checked before anything is written."""

from __future__ import annotations

import argparse
from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from pytest_batchgpu.batch.columns import Columns
from pytest_batchgpu.batch.input import BatchInput, Entry
from pytest_batchgpu.batch.journal import tag_in
from pytest_batchgpu.batch.layout import Layout
from pytest_batchgpu.batch.sources import Built, Lines, Source, is_a_batch_file
from pytest_batchgpu.engines.abilities import Abilities
from pytest_batchgpu.engines.factory import with_an_engine
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import place
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.sources import load_settings
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.models import go_to_their_own, with_one_of

if TYPE_CHECKING:
    from pytest_batchgpu.batch.rehearsal import Rehearsal


class Order:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.notes: list[str] = []
        """What the user should be told at the start."""
        self.rehearsal: Rehearsal | None = None
        if arguments.rehearsal:
            from pytest_batchgpu.batch import rehearsal  # The checks are slow to import.

            self.rehearsal = rehearsal.Rehearsal(arguments.rehearsal)
        settings = _settings(arguments, self.rehearsal)
        largest = max(stage.batch_size for stage in settings.stage)
        rehearsed = self.rehearsal and self.rehearsal.batch_size
        self.batch_size: int = arguments.batch_size or rehearsed or largest

        path = place(arguments.input)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not a regular file. Save the requests in one.")
        is_batch = settings.data.prompt_field is None and is_a_batch_file(path)
        self.layout = Layout(arguments.output, arguments.state)
        is_table = self.layout.wants_a_table(from_a_batch_file=is_batch)
        self.columns = Columns() if is_table else None
        self.journal_path = self.layout.journal(path, table=is_table)
        self.lengths = array("I")
        """Of the prompts, if there is a rehearsal to forecast from."""
        self._abilities = Abilities(settings)
        self.batch = BatchInput(self._source(arguments, settings, is_batch), self._visit)
        self.notes += self.batch.bad_rows.notes("Each gets an error in the output:")
        models = self.batch.models
        self.own_models: Collection[str] = models if go_to_their_own(models, settings) else ()
        self.settings = _with_a_model(settings, models, self.own_models)

    def _source(self, arguments: argparse.Namespace, settings: Settings, is_batch: bool) -> Source:
        shaped = arguments.config or self.rehearsal or settings.max_tokens or settings.sampling
        if is_batch and shaped and tag_in(self.journal_path) == Lines.tag:
            self.notes.append("This job began with its lines as they are, and goes on with those.")
            shaped = False
        if is_batch and not shaped:
            return Lines(place(arguments.input))
        rehearsed = self.rehearsal.run.template if self.rehearsal else None
        source = Built.of(arguments.input, settings, settings.prompt.template or rehearsed)
        self.notes += source.notes
        return source

    def _visit(self, row: Row, entry: Entry | None) -> None:
        if self.columns:
            self.columns.check(row, entry.body if entry else {})
        if entry:
            self._abilities.check(entry.path, entry.body, row.where)
            if self.rehearsal:
                self.lengths.append(prompt_length(entry.body))


def _settings(arguments: argparse.Namespace, rehearsal: Rehearsal | None) -> Settings:
    named = {name: getattr(arguments, name) for name in ("url", "model", "engine")}
    if named["url"] and len(named["url"]) == 1:
        named["url"] = named["url"][0]
    base = rehearsal.run.settings if rehearsal else None
    settings = load_settings(arguments.config, named, arguments.set, base=base)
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
