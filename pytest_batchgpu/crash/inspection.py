"""Reconciles what a job left on disk with what the engine did for it."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from pytest_batchgpu.audit.envelopes import reports_a_failure
from pytest_batchgpu.audit.outputs import OutputRow
from pytest_batchgpu.audit.replies import Replies, RowState
from pytest_batchgpu.audit.tally import Audit, Tally
from pytest_batchgpu.crash.operations import SCRATCH
from pytest_batchgpu.crash.output import Contents
from pytest_batchgpu.crash.schedule import Kind
from pytest_batchgpu.files.row import Row

_ABOUT_FAILURES = re.compile(r"(?i)error|fail|dead|reject|refus|skip|\b400\b")


class CallLog(NamedTuple):
    """What passed between the job and the engine in one trial."""

    called: Collection[str]
    delivered: Collection[str]
    """The records whose whole answers reached the job."""
    struck: Mapping[str, Kind]
    all_traced: bool
    """Every call is known to be some record's."""


class Inspection(NamedTuple):
    audit: Audit
    saved: dict[str, Row]
    """The rows that hold an answer, without their ids."""
    invented: list[str]
    """Records with an answer, for which the engine was never called."""
    reported: list[str]
    """Records that a fault struck, and that the job reported as failed."""


def inspect_output(
    contents: Contents, ids: Sequence[str], call_log: CallLog | None, folder: Path
) -> Inspection:
    """A row counts as failed if its record's calls all failed, whatever the row holds."""
    tally = Tally(ids)
    saved = {}
    invented = []
    reported = set[str]()
    for file, result in contents.rows:
        id_ = tally.own_spelling(result.id)
        row = structs.replace(result.row, fields=contents.reader.beside_id(result.row))
        rule = contents.rule_for(result)
        if contents.given and rule.state(result.row, Replies()) is RowState.FAILED:
            result = structs.replace(result, state=RowState.FAILED)
        if call_log and _reports(result, rule.added(result.row), id_, call_log):
            reported.add(id_)
            continue
        if call_log and not result.failed and id_ in tally and id_ not in call_log.delivered:
            if id_ in call_log.called:
                result = structs.replace(result, state=RowState.FAILED)
            elif call_log.all_traced:
                invented.append(id_)
        if not result.failed:
            saved[id_] = row
        tally.add_all(file, [result])
    audit = tally.audit(contents.reader)
    struck = [id_ for id_ in audit.missing if call_log and id_ in call_log.struck]
    reported.update(id_ for id_ in struck if _is_on_a_list_of_failures(id_, folder))
    audit.missing = [id_ for id_ in audit.missing if id_ not in reported]
    return Inspection(audit, saved, invented, sorted(reported - saved.keys()))


def _reports(result: OutputRow, added: dict[str, object], id_: str, call_log: CallLog) -> bool:
    """Whether the row reports the fault that struck it. After a 400, one without an answer does."""
    fault = call_log.struck.get(id_)
    if fault == "400" and id_ not in call_log.delivered:
        return result.failed or bool(_ABOUT_FAILURES.search(str([*added.values()])))
    return fault is not None and result.failed and reports_a_failure(added)


def _is_on_a_list_of_failures(id_: str, folder: Path) -> bool:
    """Look in the job's files with names such as failed.txt, beside its output or in its state."""
    for file in folder.rglob("*"):
        name = file.relative_to(folder)
        if name.parts[0] != SCRATCH and name.suffix != ".log" and _ABOUT_FAILURES.search(str(name)):
            with contextlib.suppress(OSError):
                text = f"{file.stem}\n{file.read_text(errors='replace')}"
                if re.search(rf"(?<!\w){re.escape(id_)}(?!\w)", text):
                    return True
    return False
