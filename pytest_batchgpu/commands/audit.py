"""batchgpu audit"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.analysis.census import shares_line
from pytest_batchgpu.audit.reconcile import audit
from pytest_batchgpu.night.layout import Layout
from pytest_batchgpu.night.recipe import Memo
from pytest_batchgpu.settings.sources import load_settings
from pytest_batchgpu.text import abbreviate
from pytest_batchgpu.workload.row_check import RowCheck


def main(
    *,
    source: Path,
    output: Path,
    errors: Path | None,
    id_field: str | None,
    answer_field: str | None,
    config: Path | None,
    assignments: Sequence[str],
    as_json: bool,
) -> int:
    settings = load_settings(config, {}, assignments)
    memo = Memo.read(Layout(output).beside("recipe"))  # Our own job leaves one beside its output.
    settings = structs.replace(settings, output_prefix=settings.output_prefix or memo.output_prefix)
    id_field = id_field or memo.id_field or settings.data.id_field
    check = RowCheck.of(settings) if config else None
    found = audit(source, output, errors, id_field, answer_field, settings, check)
    if as_json:
        print(msgspec.json.encode(found).decode())
        return 0 if found.clean else 1
    for note in check.notes if check else ():
        print(note)
    if found.ignored:
        print(f"Ignored, because they hold no ids: {abbreviate(found.ignored)}")
    if found.answer_fields:
        print(f"The answers are read from: {abbreviate(found.answer_fields, 10)}")
    if found.bare:
        print(f"No answer, only an id: {units.count(found.bare, 'row')}")
    if len(found.failed) == found.records:
        print(
            "No row has an answer. A column that the input already had is not taken for one."
            " If the answers are elsewhere, name their field with --answer-field."
        )
    if found.other_models:
        print(f"Replies name models that the input does not: {abbreviate(found.other_models)}")
    if found.cut_off:
        print(f"Cut off at the token limit: {units.count(found.cut_off, 'answer')}")
    if found.refusal_share is not None:
        print(shares_line(found.refusal_share, found.commonest_share))
    for missed in found.faults:
        print(missed)
    for fault in ("missing", "duplicated", "unexpected", "failed"):
        if ids := getattr(found, fault):
            print(f"{len(ids):,} {fault}: {abbreviate(ids, 10)}")
    if found.changed:
        listed = abbreviate(found.changed, 10)
        print(f"{len(found.changed):,} changed in the input since they were answered: {listed}")
    if found.torn:
        print(units.count(found.torn, "torn line"))
    records = units.count(found.records, "record")
    print(f"Clean: {records}, each answered once." if found.clean else f"Not clean, of {records}.")
    return 0 if found.clean else 1
