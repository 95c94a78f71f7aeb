"""Reconciles a job's output with its input, by id."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.audit.answers import value_at
from pytest_batchgpu.audit.inputs import ROW_TEXT, InputRows, Inputs
from pytest_batchgpu.audit.outputs import OutputReader, OutputRow, data_files
from pytest_batchgpu.audit.replies import RowState
from pytest_batchgpu.audit.stale import is_stale
from pytest_batchgpu.audit.tally import Audit, Tally
from pytest_batchgpu.audit.transform import tally_in_order
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import same_file
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.answer import Choice
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import prompt_parts, question_in
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.dataset import PROMPT_FIELDS
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.row_check import RowCheck
from pytest_batchgpu.workload.scorers import reader_of


def audit(
    source: Path,
    output: Path,
    errors: Path | None,
    id_field: str | None,
    answer_field: str | None,
    settings: Settings,
    check: RowCheck | None,
) -> Audit:
    """An answer that does not pass ``check`` has failed."""
    census = Census(reader_of(settings.scorer, settings.scoring))
    shared = [each for each in (settings.prompt.system, settings.prompt.template) if each]
    changed: dict[str, None] = {}

    def look_at(id_: str, request: Body, choices: list[Choice]) -> bool:
        own = [request[ROW_TEXT]] if ROW_TEXT in request else prompt_parts(request)
        prompt = "\n\n".join([*shared, *own])
        if check:
            record = _record_of(id_, rows.row(tally.own_spelling(id_)), settings)
            if check.fault(prompt, choices, record):
                return False
        model = request.get("model")
        census.look_at(id_, request, prompt, choices, model if isinstance(model, str) else None)
        return True

    def note_if_stale(result: OutputRow) -> OutputRow:
        id_ = tally.own_spelling(result.id)
        is_ours = reader.is_our_table(result.row)
        if id_ in rows and is_stale(id_, rows.row(id_), result.row, is_our_table=is_ours):
            changed[id_] = None
        return result

    for path in filter(None, (source, output, errors)):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if settings.output_prefix:
        answer_field = answer_field or f"{settings.output_prefix}output"
    with contextlib.closing(InputRows()) as rows:
        inputs = Inputs(source, id_field, rows)
        tally = Tally(id_ for ids in inputs.ids.values() for id_ in ids)
        reader = OutputReader(id_field, answer_field)
        reader.request_of = lambda id_: rows.request(tally.own_spelling(id_))
        reader.look_at = look_at
        reader.prefix = settings.output_prefix
        _count(inputs, output, errors, answer_field, reader, tally, note_if_stale)
    return structs.replace(
        tally.audit(reader),
        changed=list(changed),
        refusal_share=census.refusal_share,
        commonest_share=census.commonest_share,
        faults=census.faults(settings.limits),
    )


def _record_of(id_: str, row: Row, settings: Settings) -> Record:
    body = row.nested("body")
    if isinstance(body, dict):
        return Record(id_, question_in(body), None, row.where, row.fields, body)
    names = [settings.data.prompt_field] if settings.data.prompt_field else PROMPT_FIELDS
    return Record(id_, str(row.get(*names) or ""), None, row.where, row.fields)


def _count(
    inputs: Inputs,
    output: Path,
    errors: Path | None,
    answer_field: str | None,
    reader: OutputReader,
    tally: Tally,
    visit: Callable[[OutputRow], OutputRow],
) -> None:
    files = []
    for file in data_files(output):
        if any(same_file(file, other) for other in [*inputs.ids, *filter(None, [errors])]):
            continue  # An input beside its output must not pass for the answers to itself.
        answered = _transform_input(file, output, inputs.source, inputs.ids)
        if answered and not any(reader.id_of(row) in tally for row in reader.peek(file)):
            reader.torn += tally_in_order(file, inputs.ids[answered], reader, tally)
        else:
            files.append(file)
    if inputs.prompt_field and files and not any(any(reader.peek(file)) for file in files):
        reader.id_fields = [inputs.prompt_field]
        reader.id_of = inputs.id_by_prompt(inputs.prompt_field)
    reader.rule = replace(reader.rule, given=inputs.filled)
    if not answer_field:
        reader.rule = reader.rule.fitted_to(map(reader.peek, files), inputs.columns - inputs.filled)
    is_a_copy = answer_field and _is_a_copy(answer_field, inputs, reader, files)
    for file in files:
        results = map(visit, reader.read(file, states_only=True))
        tally.add_all(file, _as_failed(results) if is_a_copy else results)
    if output in reader.without_ids:
        raise InputError(
            f"No row of {output} has a field named {' or '.join(reader.id_fields)}."
            " Name the id's field with --id-field."
        )
    for result in reader.read(errors) if errors else ():
        tally.add(result.id, RowState.FAILED, from_error_file=True)


def _is_a_copy(field: str, inputs: Inputs, reader: OutputReader, files: list[Path]) -> bool:
    """Whether the input had the answer's column too, with the very same values."""
    if field.partition(".")[0].lower() not in inputs.filled:
        return False
    before = sum(hash(str(value)) for _, value in inputs.values_of(field))
    after = sum(hash(str(value_at(row, field))) for file in files for row in reader.peek(file))
    return before == after


def _as_failed(results: Iterable[OutputRow]) -> Iterator[OutputRow]:
    return (structs.replace(result, state=RowState.FAILED) for result in results)


def _transform_input(file: Path, output: Path, source: Path, inputs: Iterable[Path]) -> Path | None:
    """The input NAME that SageMaker Batch Transform answers in NAME.out."""
    name = file.relative_to(output) if output.is_dir() else Path(file.name)
    for each in inputs:
        own = each.relative_to(source) if source.is_dir() else each.name
        if str(name) == f"{own}.out":
            return each
    return None
