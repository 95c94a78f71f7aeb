"""The files of a dataset that is a folder, as Spark, Hive and the Hub write one."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import is_url
from pytest_batchgpu.files.rows import SUFFIXES, suffix_of
from pytest_batchgpu.text import abbreviate

_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|notice)(\.\w+)?|.*\.md|dataset_infos?\.json")
_TABLE_LOGS = ("_delta_log", ".hoodie")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")


def is_hidden(name: str) -> bool:
    """Writers keep their markers and unfinished work under such names, as in ``_temporary``."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def files_in(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield a folder's files in order, without the hidden ones."""
    real = folder if is_url(folder) else folder.resolve()
    if real in _above:  # A link leads back to it.
        return
    for path in sorted(folder.iterdir()):
        if is_hidden(path.name):
            continue
        if path.is_dir():
            yield from files_in(path, _above | {real})
        else:
            yield path


def input_files_in(folder: Path) -> list[Path]:
    """List the files that should hold a folder's rows."""
    for log in _TABLE_LOGS:
        if (folder / log).is_dir():
            raise InputError(
                f"{folder} is a table with a log, {log}, so its files hold deleted rows too."
                " Export it as plain Parquet."
            )
    return [path for path in files_in(folder) if not _ABOUT_THE_DATA.fullmatch(path.name)]


def refuse_unknown_formats(folder: Path, files: Sequence[Path]) -> None:
    """Leaving such a file out could lose rows. Hive's have no suffix, and are read by content."""
    unknown = [path for path in files if suffix_of(path) not in (*SUFFIXES, "")]
    if unknown:
        raise InputError(
            f"The folder {folder} has {abbreviate([_name_in(folder, path) for path in unknown])},"
            " in no format that is known. Save any rows as JSONL, JSON, CSV or Parquet, and move"
            " other files out, or start their names with an underscore."
        )


def is_of_split(folder: Path, path: Path, split: str) -> bool:
    """Whether the file or a folder above it is named after a split, as test-0001.parquet is."""
    pattern = rf"(^|/){re.escape(split)}(?![a-z])"
    return re.search(pattern, _name_in(folder, path), re.IGNORECASE) is not None


def partition_columns(folder: Path, files: Sequence[Path]) -> list[dict[str, object]]:
    """Return for each file the columns that its folders' names hold, such as ``day=2027-01-31``.

    A column is text unless all its values are whole numbers.
    """
    texts = [dict(_partitions(path.relative_to(folder))) for path in files]
    wordy = {
        name
        for each in texts
        for name, text in each.items()
        if text is not None and not _WHOLE_NUMBER.fullmatch(text)
    }
    return [
        {name: text if text is None or name in wordy else int(text) for name, text in each.items()}
        for each in texts
    ]


def _partitions(path: Path) -> Iterator[tuple[str, str | None]]:
    for part in path.parts[:-1]:
        name, equals, value = part.partition("=")
        if name and equals:
            yield unquote(name), None if value == _HIVE_NULL else unquote(value)


def _name_in(folder: Path, path: Path) -> str:
    return str(path.relative_to(folder))
