"""A lock on one GPU, shared by every account on the machine."""

import contextlib
import fcntl
import os
from pathlib import Path

from pytest_batchgpu.errors import EngineError

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK


class GpuLock:
    """It is not a filelock.FileLock, which refuses a file in /tmp that another account made."""

    def __init__(self, uuid: str) -> None:
        # Not the temporary folder of this user or job: every run on the machine has to agree.
        folder = Path(os.environ.get("BATCHGPU_LOCK_DIR", "/tmp"))
        self._path = folder / f"batchgpu-{uuid.replace('/', '-')}.lock"
        self._file: int | None = None

    def try_to_take(self) -> bool:
        """Take the lock unless another run has it. It ends with this process at the latest."""
        try:
            self._file = self._open()
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            return False
        except OSError as error:
            self.release()
            raise EngineError(
                f"Cannot lock {self._path}: {error.strerror}. Set BATCHGPU_LOCK_DIR."
            ) from None
        return True

    def release(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            os.fchmod(file, 0o666)  # Whatever the umask.
            return file
        # Without O_CREAT, which Linux refuses on another account's file in a sticky folder.
        writable = os.access(self._path, os.W_OK)
        return os.open(self._path, (os.O_RDWR if writable else os.O_RDONLY) | _SAFELY)
