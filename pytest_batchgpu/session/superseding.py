"""Takes the last verdict out of a run's folder, before anything can refuse the new run.

Otherwise a refused run would leave an older PASS there, for CI or ``--rehearsal`` to trust. The
older run's evidence and baseline stay until the new run begins.
"""

import argparse
import contextlib
from pathlib import Path

from pytest_batchgpu.errors import SaveError
from pytest_batchgpu.evidence.writer import HOME, LATEST, mark_as_superseded
from pytest_batchgpu.settings.sources import paths_in_settings

_RUNS_NOTHING = ("collectonly", "setupplan", "help", "version", "markers", "showfixtures")


def supersede_the_last_run(option: argparse.Namespace, here: Path) -> None:
    if any(getattr(option, name, False) for name in _RUNS_NOTHING):
        return
    file = here / Path(option.gpu_config).expanduser() if option.gpu_config else None
    named = {"out": option.gpu_out, "baseline": option.gpu_baseline}
    search_from = None if option.gpu_demo else here
    paths = paths_in_settings(file, named, option.gpu_set, search_from=search_from)
    folder = paths.get("out", here / HOME / LATEST)
    if "baseline" in paths and folder.resolve() in (paths["baseline"], paths["baseline"].parent):
        return  # The user has named it as the record of an older run.
    with contextlib.suppress(OSError, SaveError):  # A run that cannot write there says so itself.
        if "out" in paths:
            mark_as_superseded(folder)
        else:
            folder.unlink()
