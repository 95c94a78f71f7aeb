"""batchgpu status"""

import contextlib
from pathlib import Path

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.night.layout import Layout
from pytest_batchgpu.night.results import decode_result
from pytest_batchgpu.night.status import Status
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.reader import decode_saved
from pytest_batchgpu.text import escape_controls


def main(*, output: Path, state: Path | None, as_json: bool) -> int:
    layout = Layout(output, state)
    status = Status.read(layout.beside("status")) or _from_the_journal(layout)
    if as_json:
        words = {"warnings": list(status.warnings().values()), "proof": " ".join(status.proof())}
        print(msgspec.json.encode(msgspec.to_builtins(status) | words).decode())
        return 0
    lines = [
        f"{status.state.capitalize()}: {status.counts()}",
        *filter(None, [status.reason]),
        *status.outlook(),
        *status.figures(),
        *status.warnings().values(),
    ]
    print(escape_controls("\n".join(dict.fromkeys(lines))))
    return 0


def _from_the_journal(layout: Layout) -> Status:
    """Sum up a job that saved no status, and whose input is therefore not known."""
    journal = layout.output if layout.is_a_journal else layout.beside("journal")
    if not journal.is_file():
        raise InputError(
            f"No batchgpu run has worked on {layout.output}: there is no {layout.beside('status')}."
            " Name the job's --output, and its --state if it had one."
        )
    status = Status(state="stopped", reason="It saved no status, so what is left is not known.")
    with journal.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, RecursionError):
                row = decode_result(line)
                answer = decode_saved(Request("", {}), row.reply)
                status.add(row.status, answer, failed=bool(row.error))
    return status
