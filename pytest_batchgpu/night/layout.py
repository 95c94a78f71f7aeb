"""Where a job keeps its files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.folders import is_hidden
from pytest_batchgpu.files.places import is_url, same_file
from pytest_batchgpu.files.rows import WORKBOOKS, suffix_of
from pytest_batchgpu.night.journal import first_id_in

_TABLES = (".parquet", ".csv", ".tsv")
_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Layout:
    output: Path
    state: Path | None = None
    """The folder for all but the output."""

    def beside(self, suffix: str) -> Path:
        """Return the path of one of the job's own files, which are all on this machine."""
        output = self.output
        name = self.output.name
        if is_url(output) or self.state:  # Outputs in two folders can have the same name.
            whole = str(output if is_url(output) else output.resolve())
            name += f".{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
        return (self.state or (Path() if is_url(output) else output.parent)) / f"{name}.{suffix}"

    @property
    def partial(self) -> Path:
        """Where a job that stops with work left writes the rows that it has."""
        name = self.output.name
        stem = Path(name[:-3] if name.lower().endswith(".gz") else name).stem
        return self.output.with_name(f"{stem}.partial{name.removeprefix(stem)}")

    def wants_a_table(self, *, from_a_batch_file: bool) -> bool:
        if self.is_a_journal:  # A job that began with this name goes on.
            return False
        suffix = suffix_of(self.output)
        if suffix in WORKBOOKS or not (from_a_batch_file or suffix in _TABLES + _LINES):
            raise InputError(
                f"{self.output} has no known format. End --output in .parquet, .csv or .jsonl."
            )
        return suffix in _TABLES or not from_a_batch_file

    @property
    def is_a_journal(self) -> bool:
        return not is_url(self.output) and self.output.is_file() and bool(first_id_in(self.output))

    def journal(self, source: Path, *, table: bool) -> Path:
        """Return the journal's path, and refuse an output that is not this job's to replace."""
        output = self.output
        journal = self.beside("journal")
        if output.exists() and (not output.is_file() or same_file(output, source)):
            raise InputError(
                f"{output} is the input, or not a regular file. Pass another --output."
            )
        if source.is_dir() and _is_visible_in(source, output):
            raise InputError(
                f"{output} is inside the input, {source}, so the next start would read it as rows."
                " Pass another --output."
            )
        if not (table or is_url(output)):
            return output
        if output.exists() and output.stat().st_size and not journal.exists():
            raise InputError(
                f"{output} exists without its journal, {journal}, so this job did not write this"
                " file. It is left as it is. Pass a new --output."
            )
        return journal


def _is_visible_in(folder: Path, path: Path) -> bool:
    inside = f"{folder if is_url(folder) else folder.resolve()}".rstrip("/") + "/"
    whole = str(path if is_url(path) else path.resolve())
    return whole.startswith(inside) and not any(map(is_hidden, whole[len(inside) :].split("/")))
