"""``batchgpu run --dry-run``: says what a start would do. It sends and writes nothing."""

import numpy as np

from pytest_batchgpu import units
from pytest_batchgpu.night.options import JobOptions
from pytest_batchgpu.night.progress import TODO, Progress
from pytest_batchgpu.night.redo import Redo
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.night.status import Status
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import escape_controls
from pytest_batchgpu.workload.preview import preview

_SHOWN = 3


def dry_run(options: JobOptions, spec: JobSpec) -> Status:
    progress = Progress(spec.journal_path, spec.batch)
    redo = Redo(options, spec, progress)
    is_left = np.frombuffer(progress.states, np.uint8) == TODO
    is_left[list(redo.rows)] = True
    left = np.flatnonzero(is_left)
    requests = units.count(len(spec.batch.order.distinct(left)), "request")
    lines = [*spec.notes, *(redo.notes() or [f"{progress.changes}."]), f"It would send {requests}."]
    for position in left[:_SHOWN].tolist():
        entry = spec.batch[position]
        lines += ["", preview(entry.id, entry.body)]
    print(escape_controls(Redactor(spec.settings, options.input)("\n".join(lines))))
    return Status(
        state="not started", records=spec.batch.row_count, left=len(left), changes=progress.changes
    )
