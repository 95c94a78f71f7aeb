"""Chooses the saved rows that a start does again, and refuses those that it cannot go on with."""

import time
from pathlib import Path

import msgspec
from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.durable import write_atomically
from pytest_batchgpu.files.lines import read_lines
from pytest_batchgpu.night.models import refuse_other_jobs
from pytest_batchgpu.night.options import HOW_TO_START_ANEW, REDO_ALL, REDO_CUT_OFF, JobOptions
from pytest_batchgpu.night.progress import FAILED, TODO, Progress
from pytest_batchgpu.night.recipe import Memo, Recipe, change_in
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.keys import hash_of


class Redo:
    """The same command has to resume a job, so a ``--redo`` that is under way is not begun again.

    Until the job is finished, it applies only to the rows that were saved before it began.
    """

    def __init__(self, options: JobOptions, spec: JobSpec, progress: Progress) -> None:
        """Raises InputError if rows that would be kept are from other settings."""
        self._spec = spec
        self._progress = progress
        self._file = spec.layout.beside("recipe")
        self._saved = Memo.read(self._file)
        self._memo = self._saved
        self.rows: set[int] = set()
        """The positions of the saved rows to do again."""
        if options.retry_failed:
            self.rows.update(progress.positions_in(FAILED).tolist())
        if options.redo:
            self._choose(options.redo)
        if options.redo != REDO_ALL:
            self._refuse_other_settings()
            if model := spec.settings.model:  # Before the load, which can take minutes.
                models = [model, *spec.own_models]
                refuse_other_jobs(progress.origins, models, spec.settings.model_aliases)

    def notes(self) -> list[str]:
        changes = self._progress.changes
        if not (changes.kept or changes.changed or changes.gone):
            return []
        again = f" It redoes {units.count(len(self.rows), 'kept row')}." if self.rows else ""
        return [f"{changes}.{again}"]

    def note_the_recipe(self, redact: Redactor) -> None:
        encoded = redact.json(msgspec.json.encode(self._spec.batch.source.recipe))
        settings = self._spec.settings
        memo = structs.replace(
            self._memo,
            recipe=msgspec.json.decode(encoded, type=Recipe),
            id_field=settings.data.id_field,
            output_prefix=settings.output_prefix,
        )
        self._save(memo)

    def begin(self) -> None:
        self._save(self._memo)

    def end(self) -> None:
        self._save(structs.replace(self._memo, redo=None, redo_began=0))

    def _save(self, memo: Memo) -> None:
        self._memo = memo
        if memo != self._saved:
            write_atomically(self._file, msgspec.json.encode(memo))
            self._saved = memo

    def _choose(self, which: str) -> None:
        progress = self._progress
        named = []
        if which == REDO_ALL:
            chosen = list(range(len(progress.states)))
        elif which == REDO_CUT_OFF:
            chosen = [position for position, is_cut in enumerate(progress.cut_off) if is_cut]
        else:
            chosen = named = _named_in(Path(which), progress)
        settings = self._spec.settings
        recipe = self._spec.batch.source.recipe
        this = hash_of([which, named, recipe.hash, settings.model, settings.max_tokens])
        if self._memo.redo != this:
            began = max(time.time_ns() // 1000, max(progress.saved_at) + 1)
            self._memo = structs.replace(self._memo, redo=this, redo_began=began)
        is_older = (p for p in chosen if progress.saved_at[p] < self._memo.redo_began)
        self.rows.update(position for position in is_older if progress.states[position] != TODO)

    def _refuse_other_settings(self) -> None:
        progress = self._progress
        changes = []
        if progress.has_another_recipe:
            old = self._memo.recipe
            changes = self._spec.batch.source.recipe.changes_since(old) if old else []
            changes = changes or ["the prompt or the sampling"]
        if progress.lowered_limit:
            before, now = progress.lowered_limit
            changes.append(change_in("max_tokens, which may only rise", before or None, now))
        if changes:
            listed = "".join(f"\n  {change}" for change in changes)
            message = (
                f"The answers in {self._spec.journal_path} were made with other settings:{listed}\n"
                f"Restore those, or {HOW_TO_START_ANEW}."
            )
            raise InputError(Redactor(self._spec.settings)(message))
        if progress.older.unmatched:
            raise InputError(
                f"A version before 0.3 wrote {self._spec.journal_path}, and the input or the"
                " settings have changed since. It cannot tell which rows did. Run the job once as"
                f" it was, which converts the file and keeps its answers, or {HOW_TO_START_ANEW}."
            )


def _named_in(file: Path, progress: Progress) -> list[int]:
    if not file.is_file():
        raise InputError(f"--redo takes cut-off, all or a file of ids, and {file} is no file.")
    wanted = dict.fromkeys(filter(None, map(str.strip, read_lines(file))))
    found = {entry.id: entry.position for entry in progress.batch if entry.id in wanted}
    rejected = {row.id for row in progress.batch.rejected.values()}
    if unknown := [id_ for id_ in wanted if id_ not in found and id_ not in rejected]:
        raise InputError(
            f"{file} names ids that the input lacks: {abbreviate(unknown)}. Write one id on each"
            " line, with no header. A row without an id has its number, counting from 0."
        )
    return list(found.values())
