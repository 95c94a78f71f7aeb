"""Turns what a user wrote into typed settings, or into one message about what is wrong."""

import re
from collections.abc import Iterator
from datetime import date, time
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import inspect

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.engine_names import SERVER_ENGINE
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.window import window_conflicts
from pytest_batchgpu.text import did_you_mean

T = TypeVar("T")
_SCHEMA = inspect.type_info(Settings)
_OWNED_BY_THE_RUN = {"model", "messages", "prompt", "stream", "stream_options", "max_tokens"}


def validate(table: dict[str, Any]) -> Settings:
    settings = _convert(table, Settings, "")
    for conflict in _conflicts(settings):
        raise InputError(conflict)
    if settings.scoring.schema and settings.scorer is None:
        return msgspec.structs.replace(settings, scorer="json")
    return settings


def extension_options(settings: Settings, name: str, kind: type[T] | None) -> T | None:
    """Return the table ``[extensions.NAME]`` as an instance of the extension's own ``kind``."""
    table = settings.extensions.get(name, {})
    if kind is None and table:
        raise InputError(f"{name} has no settings. Remove extensions.{name}.{min(table)}.")
    return _convert(table, kind, f"extensions.{name}") if kind else None


def _convert(table: dict[str, Any], kind: type[T], place: str) -> T:
    schema = _SCHEMA if kind is Settings else inspect.type_info(kind)
    try:
        return msgspec.convert(_normalise(table, schema, place), kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = re.sub(r"\[(\d+)\]", lambda index: f".{int(index[1]) + 1}", key.rstrip("`"))
        key = ".".join(filter(None, [place, key]))
        problem = problem.replace(" | null", "").replace("`", "")
        raise InputError(f"The setting {key} is wrong: {problem}.") from None


def wants_text(key: str) -> bool:
    """Whether the setting with this dotted name can only be a string."""
    kinds = [_SCHEMA]
    for name in key.split("."):
        tables = [kind for kind in kinds if isinstance(kind, inspect.StructType)]
        fields = [field for table in tables for field in table.fields if field.encode_name == name]
        kinds = _alternatives(fields[0].type) if fields else []
    return len(kinds) == 1 and isinstance(kinds[0], inspect.StrType)


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    options = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [option for option in options if not isinstance(option, inspect.NoneType)]


def _normalise(value: Any, expected: inspect.Type, key: str) -> Any:
    """Read durations, sizes and shares, and refuse unknown names."""
    for kind in _alternatives(expected):
        match kind, value:
            case inspect.Metadata(extra={"parse": parse}), str():
                try:
                    return parse(value)
                except ValueError as error:
                    raise InputError(f"The setting {key} = {value!r} is wrong: {error}.") from None
            case inspect.StrType(), date() | time():  # TOML has these without quotes.
                return value.isoformat()
            case inspect.LiteralType(), str() if value not in kind.values:
                hint = did_you_mean(value, map(str, kind.values))
                raise InputError(f"The setting {key} cannot be {value!r}. {hint}")
            case inspect.VarTupleType(), list() | tuple():
                return [
                    _normalise(item, kind.item_type, f"{key}.{number}")
                    for number, item in enumerate(value, 1)
                ]
            case inspect.DictType(), dict():
                return {k: _normalise(v, kind.value_type, f"{key}.{k}") for k, v in value.items()}
            case inspect.StructType() | inspect.DataclassType(), dict():
                return _normalise_table(value, kind, f"{key}." if key else "")
    return value


def _normalise_table(
    table: dict[str, Any], kind: inspect.StructType | inspect.DataclassType, prefix: str
) -> Any:
    fields = {field.encode_name: field.type for field in kind.fields}
    for name in table:
        if name not in fields:
            elsewhere = [key for key in all_keys() if key.rpartition(".")[2] == name]
            hint = did_you_mean(name, fields)
            if elsewhere and not prefix.startswith("extensions."):
                hint = f"Did you mean {' or '.join(elsewhere)}?"
            raise InputError(f"There is no setting {prefix}{name}. {hint}")
    return {name: _normalise(value, fields[name], prefix + name) for name, value in table.items()}


def all_keys(expected: inspect.Type = _SCHEMA, key: str = "") -> Iterator[str]:
    """The dotted name of every setting."""
    kind = _alternatives(expected)[0]
    if isinstance(kind, inspect.VarTupleType):
        kind = kind.item_type
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from all_keys(field.type, f"{key}.{field.encode_name}".lstrip("."))
    else:
        yield key


def _conflicts(settings: Settings) -> Iterator[str]:
    attached = settings.url is not None
    launched = settings.engine_command is not None
    if not all(map(_is_http, settings.urls)):
        yield "The setting url is wrong. Write it like http://127.0.0.1:8000/v1."
    if attached and launched:
        yield "Both url and engine_command are set. Keep url to attach, or the command to start."
    if (attached or launched) and settings.engine not in (None, SERVER_ENGINE):
        key = "url" if attached else "engine_command"
        yield f'{key} needs engine = "openai", not "{settings.engine}". Remove one of the two.'
    if settings.engine == SERVER_ENGINE and not (attached or launched):
        yield 'engine = "openai" needs a server. Pass --gpu-url, or set engine_command.'
    if launched and "{port}" not in str(settings.engine_command):
        yield "engine_command has no {port}. Put it where the server takes its port number."
    if (attached or launched) and settings.engine_args:
        yield "engine_args cannot reach an openai server. Put them in the server's own command."
    if attached and (settings.replicas > 1 or settings.ray_address):
        yield "replicas and ray_address start engines, and url attaches. Give url a list instead."
    if settings.replica_count == 1 and settings.window and (settings.window.replicas or 1) > 1:
        yield "window.replicas needs a run with two or more replicas. Set replicas, or remove it."
    if attached and settings.reuse:
        yield "reuse starts fresh engines, which a url cannot give. Set engine or engine_command."
    if settings.window:
        yield from window_conflicts(settings.window)
    if owned := _OWNED_BY_THE_RUN & settings.sampling.keys():
        yield f"sampling.{min(owned)} is set by the run itself. Remove it from [sampling]."
    if settings.sampling.get("n", 1) != 1 and not settings.sampling.get("temperature"):
        yield "sampling.n needs samples that can differ. Set sampling.temperature above 0."
    for number, stage in enumerate(settings.stage, 1):
        if stage.batch_size > stage.records:
            yield (
                f"Stage {number} cannot fill a batch of {stage.batch_size} with {stage.records}"
                " records. Raise its records or lower its batch_size."
            )
        if (stage.reference_batch_size or 0) >= stage.batch_size:
            yield f"Stage {number}: set reference_batch_size below its batch_size."
        if stage.rehearse and stage.records < 2:
            yield f"Stage {number} cannot be stopped part-way with one record. Raise its records."


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url
        return (
            plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        return False
