"""Reconciles a job's output with its input, by id."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from pytest_batchgpu.analysis.census import Census
from pytest_batchgpu.audit.answers import value_at
from pytest_batchgpu.audit.inputs import ROW_TEXT, Inputs, Requests
from pytest_batchgpu.audit.outputs import OutputReader, OutputRow, data_files
from pytest_batchgpu.audit.replies import State
from pytest_batchgpu.audit.tally import Audit, Tally
from pytest_batchgpu.audit.transform import tally_in_order
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import same_file
from pytest_batchgpu.routes.answer import Choice
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.requests import prompt_parts
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.scorers import reader_of


def audit(
    source: Path,
    output: Path,
    errors: Path | None = None,
    id_field: str | None = None,
    answer_field: str | None = None,
    settings: Settings | None = None,
) -> Audit:
    settings = settings or Settings()
    census = Census(reader_of(settings.scorer, settings.scoring))
    shared = [each for each in (settings.prompt.system, settings.prompt.template) if each]

    def look_at(id_: str, request: Body, choices: list[Choice]) -> None:
        own = [request[ROW_TEXT]] if ROW_TEXT in request else prompt_parts(request)
        model = request.get("model")
        prompt = "\n\n".join([*shared, *own])
        census.look_at(id_, request, prompt, choices, model if isinstance(model, str) else None)

    for path in filter(None, (source, output, errors)):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    with contextlib.closing(Requests()) as requests:
        inputs = Inputs(source, id_field, requests)
        tally = Tally(id_ for ids in inputs.ids.values() for id_ in ids)
        reader = OutputReader(id_field, answer_field)
        reader.request_of = lambda id_: requests.get(tally.own_spelling(id_))
        reader.look_at = look_at
        _count(inputs, output, errors, answer_field, reader, tally)
    return structs.replace(
        tally.audit(reader),
        refusal_share=census.refusal_share,
        commonest_share=census.commonest_share,
        faults=census.faults(settings.limits),
    )


def _count(
    inputs: Inputs,
    output: Path,
    errors: Path | None,
    answer_field: str | None,
    reader: OutputReader,
    tally: Tally,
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
        results = reader.read(file, states_only=True)
        tally.add_all(file, _as_failed(results) if is_a_copy else results)
    if output in reader.without_ids:
        raise InputError(
            f"No row of {output} has a field named {' or '.join(reader.id_fields)}."
            " Name the id's field with --id-field."
        )
    for result in reader.read(errors) if errors else ():
        tally.add(result.id, State.FAILED, from_error_file=True)


def _is_a_copy(field: str, inputs: Inputs, reader: OutputReader, files: list[Path]) -> bool:
    """Whether the input had the answer's column too, with the very same values."""
    if field.partition(".")[0].lower() not in inputs.filled:
        return False
    before = sum(hash(str(value)) for _, value in inputs.values_of(field))
    after = sum(hash(str(value_at(row, field))) for file in files for row in reader.peek(file))
    return before == after


def _as_failed(results: Iterable[OutputRow]) -> Iterator[OutputRow]:
    return (structs.replace(result, state=State.FAILED) for result in results)


def _transform_input(file: Path, output: Path, source: Path, inputs: Iterable[Path]) -> Path | None:
    """The input NAME that SageMaker Batch Transform answers in NAME.out."""
    name = file.relative_to(output) if output.is_dir() else Path(file.name)
    for each in inputs:
        own = each.relative_to(source) if source.is_dir() else each.name
        if str(name) == f"{own}.out":
            return each
    return None
