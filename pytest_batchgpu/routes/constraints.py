"""What a request's answer has to fit, however the request spells that."""

from typing import Any, Literal, NamedTuple

from pytest_batchgpu.files.nested import decode
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.schemas import json_misfit, matches
from pytest_batchgpu.routes.thoughts import visible_part, without_a_thought

Kind = Literal["json", "regex", "choice", "grammar"]

_FIELDS: dict[str, Kind] = {
    "guided_json": "json",  # Older vLLM. Newer versions ignore these fields.
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",  # llama.cpp
    "grammar": "grammar",
    "regex": "regex",  # SGLang
    "ebnf": "grammar",
}
_IN_STRUCTURED_OUTPUTS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")
_WRAPPERS = ("nvext", "extra_body")
"""NVIDIA's place for more fields, and the OpenAI client's, which gets copied into Batch files."""
_EVERY_FIELD = {"response_format", "text", "format", "structured_outputs", *_FIELDS, *_WRAPPERS}


class Constraint(NamedTuple):
    kind: Kind
    rule: Any
    """A JSON Schema, a regular expression, a list of texts or a grammar."""

    def misfit(self, text: str, *, cut_off: bool) -> str | None:
        """Say how an answer breaks it. A grammar is not parsed, so only a cut breaks that."""
        if self.kind == "json":
            return json_misfit(without_a_thought(text), self.rule)
        if cut_off and self.kind != "choice":  # What is there may match, and still lack its end.
            return f"does not finish its {self.kind}"
        # A thought and the white space around an answer are written outside the constraint.
        spellings = {text, visible_part(text).strip()}
        if self.kind == "choice" and spellings.isdisjoint(map(str, self.rule)):
            return "is not one of the request's choices"
        if self.kind == "regex" and not any(matches(self.rule, t, whole=True) for t in spellings):
            return "does not match the request's regular expression"
        return None


def constraint_of(request: Body) -> Constraint | None:
    """Return the request's constraint, or None if its answer is free text."""
    if _EVERY_FIELD.isdisjoint(request):  # The patterns are slow, and most requests have none.
        return None
    match request.get("structured_outputs"):
        case {"json_object": True}:
            return Constraint("json", {})
        case dict(options):
            for kind in _IN_STRUCTURED_OUTPUTS:
                if found := _usable(kind, options.get(kind)):
                    return found
    for name, kind in _FIELDS.items():
        if found := _usable(kind, request.get(name)):
            return found
    for name in _WRAPPERS:
        if isinstance(inner := request.get(name), dict) and (found := constraint_of(inner)):
            return found
    match request:
        case {"response_format": dict(shape)} | {"text": {"format": dict(shape)}}:
            return _of_a_format(shape)
        case {"format": "json"}:  # Ollama's own API
            return Constraint("json", {})
        case {"format": dict(schema)}:
            return Constraint("json", schema)
    return None


def schema_of(request: Body) -> Any:
    """Return the JSON Schema of a request's answer, or None if that need not be JSON."""
    constraint = constraint_of(request)
    return constraint.rule if constraint and constraint.kind == "json" else None


def field_names(request: Body) -> list[str]:
    """Return the top-level fields that the request's schema gives its answer."""
    match schema_of(request):
        case {"properties": dict(properties)}:
            return list(properties)
    return []


def fields_in(request: Body, text: str) -> Body:
    """Return the fields of a structured output. Free text has none."""
    if schema_of(request) is None:
        return {}
    try:
        return decode(without_a_thought(text), type=dict[str, Any])
    except ValueError:
        return {}


def _of_a_format(shape: Body) -> Constraint | None:
    match shape:
        case {"type": "text"}:
            return None
        case {"type": "regex", "value": pattern} | {"type": "regex", "regex": pattern}:
            return _usable("regex", pattern)
        case (
            {"json_schema": {"schema": schema}}
            | {"schema": schema}
            | {"type": "json" | "json_object", "value": schema}
        ):
            return _usable("json", schema) or Constraint("json", {})
        case {"type": "json" | "json_object" | "json_schema"}:
            return Constraint("json", {})
    return None


def _usable(kind: Kind, rule: object) -> Constraint | None:
    match kind, rule:
        case "json", str(encoded):
            try:
                return Constraint(kind, decode(encoded, object))
            except ValueError:
                return Constraint(kind, {})
        case ("json", dict()) | ("choice", [_, *_]):
            return Constraint(kind, rule)
        case "regex" | "grammar", str() if rule:
            return Constraint(kind, rule)
    return None
