"""Finds a dataset's rows: in a file, in a folder or on the Hugging Face Hub."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files import folders
from pytest_batchgpu.files.places import is_url, place
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.files.rows import SUFFIXES, read_rows, suffix_of
from pytest_batchgpu.settings.schema import Data
from pytest_batchgpu.text import abbreviate, one_line

_USUAL_SPLIT = "test"


class RowSource:
    """A folder is listed once, so every reading has the same files.

    Of a folder, a job's input is every file. A dataset for the stages ``prefers_tests``: it is the
    test split, if there is one. ``data.split`` chooses for both.
    """

    def __init__(self, name: str, data: Data, *, prefers_tests: bool) -> None:
        self.name = name
        self.files: list[Path] = []
        """A dataset on the Hub has none."""
        self.notes: list[str] = []
        self._data = data
        self._folder: Path | None = None
        path = place(os.path.expanduser(name))  # noqa: PTH111 A URL is no Path.
        if name == "gsm8k":
            return
        like_a_file = suffix_of(path) in SUFFIXES or name.startswith((".", "/", "~"))
        if path.is_dir():
            self._folder = path
            self.files = self._files_of_the_split(path, prefers_tests)
        elif like_a_file or is_url(name) or path.exists():
            self.files = [path]

    def rows(self, columns: Collection[str]) -> Iterator[Row]:
        """Yield the rows. A table's header is a line that has one of ``columns``."""
        if self._folder:
            partitions = folders.partition_columns(self._folder, self.files)
            for file, own in zip(self.files, partitions, strict=True):
                for row in read_rows(file, columns):
                    for name, value in own.items():
                        row.fields.setdefault(name, value)
                    yield row
        elif self.files:
            yield from read_rows(self.files[0], columns)
        elif self.name == "gsm8k":
            yield from _hub_rows("openai/gsm8k", self._data.config or "main", self._data.split)
        else:
            yield from _hub_rows(self.name, self._data.config, self._data.split)

    def _files_of_the_split(self, folder: Path, prefers_tests: bool) -> list[Path]:
        chosen = every = folders.input_files_in(folder)
        if split := self._data.split or (prefers_tests and _USUAL_SPLIT):
            chosen = [path for path in every if folders.is_of_split(folder, path, split)]
        if not (chosen or self._data.split):
            chosen = every
        if not chosen:
            raise InputError(
                f"The folder {folder} has no {self._data.split or 'JSONL, JSON, CSV or Parquet'}"
                " files. Name a dataset file instead."
            )
        folders.refuse_unknown_formats(folder, chosen)
        if others := [str(path.relative_to(folder)) for path in sorted({*every} - {*chosen})]:
            self.notes.append(
                f"Of {folder}, only the {split} split is read (data.split), and not"
                f" {abbreviate(others)}."
            )
        return chosen


def _hub_rows(name: str, config: str | None, split: str | None) -> Iterator[Row]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
        split = split or (next(iter(splits)) if len(splits) == 1 else "test")
        if split not in splits:
            raise LookupError(
                f"it has the splits {abbreviate(list(splits))}; set data.split to one"
            )
    except Exception as error:  # datasets lets through whatever its HTTP and file layers raise.
        raise InputError(
            f"Cannot load the dataset {name}, which is no file or folder here, from the Hub:"
            f" {one_line(str(error), 500).rstrip('.')}. Check the name and the network, or name a"
            " file. A stage can also use the dataset practice, which needs no download."
        ) from None
    for number, fields in enumerate(splits[split], 1):
        yield Row(f"{name}, row {number}", fields)
