"""A file that a job may replace only while it is as that job wrote it."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pytest_batchgpu.errors import SaveError, saving
from pytest_batchgpu.files.durable import replacing, sync_folder, write_atomically
from pytest_batchgpu.files.places import is_url, upload


@dataclass(frozen=True)
class OwnedFile:
    path: Path
    hashes: Path
    """Where its hash is kept."""

    @property
    def is_foreign(self) -> bool:
        known = self.hashes.read_text().split() if self.hashes.exists() else []
        return self._hash() not in ("", *known)

    @property
    def refusal(self) -> str:
        return (
            f"This job did not write {self.path}, or the file was edited since, so it is left as it"
            " is. Move it away and run the same command: saved answers are not asked again."
        )

    def adopt(self) -> None:
        write_atomically(self.hashes, self._hash())

    @contextlib.contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Write it so that it appears whole or not at all."""
        remote = is_url(self.path)
        local = self.hashes.with_suffix(".upload") if remote else self.path.resolve()
        with replacing(local) as file:
            yield file
            file.flush()
            if self.is_foreign:
                raise SaveError(self.refusal)
            # Both count as ours, because a crash can come before or after the rename.
            write_atomically(self.hashes, f"{self._hash()}\n{_hash_of(Path(file.name))}\n")
        sync_folder(local.parent)
        if remote:
            try:
                upload(local, self.path)
            finally:
                local.unlink()

    def remove(self) -> None:
        if self.hashes.exists() and not self.is_foreign:
            with saving(self.path):
                self.path.unlink(missing_ok=True)
                self.hashes.unlink()

    def _hash(self) -> str:
        with saving(self.path):
            return _hash_of(self.path) if self.path.exists() and self.path.stat().st_size else ""


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
