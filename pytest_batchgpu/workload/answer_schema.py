"""The JSON Schema file of ``scoring.schema``, which is both sent to the model and checked."""

from pathlib import Path
from typing import Any

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import read_text
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.routes.constraints import constraint_of
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.table import route_of
from pytest_batchgpu.text import one_line


def read_schema(file: str) -> Any:
    import jsonschema

    try:
        schema = parse_json(read_text(Path(file)))
        match schema:  # As OpenAI's docs show one.
            case {"json_schema": {"schema": inner}} | {"name": str(), "schema": inner}:
                schema = inner
        jsonschema.Draft202012Validator.check_schema(schema)
    except (ValueError, jsonschema.SchemaError) as error:
        raise InputError(f"{file} is not a JSON schema: {one_line(str(error))}") from None
    return schema


def under_schema(body: Body, schema: Any) -> Body:
    """Ask for an answer that fits, unless the request says for itself what form it wants."""
    has_a_form = constraint_of(body) or body.keys() & {"response_format", "tools", "functions"}
    if has_a_form or not route_of(body).streams:
        return body
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return body | {"response_format": shape}
