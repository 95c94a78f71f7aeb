"""Makes room for a batch's connections."""

import resource

from pytest_batchgpu.errors import InputError

_SPARE_FILES = 128


def allow_connections(count: int) -> None:
    """Raise the open-file limit. Running out of files would look like errors of the engine."""
    needed = count + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise InputError(
            f"This batch size needs {needed:,} open files, and the limit is {hard:,}."
            f" Raise it with `ulimit -n {needed}`, or lower the batch size."
        ) from None
