"""The built-in scorers. Each reads an output's answer, and compares it with the gold one."""

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import msgspec

from pytest_batchgpu import extensions
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.lines import read_text
from pytest_batchgpu.files.nested import canonical, leaves, parse_json
from pytest_batchgpu.routes.schemas import validator_for
from pytest_batchgpu.routes.thoughts import visible_part, without_a_thought
from pytest_batchgpu.settings.schema import Scoring, Settings
from pytest_batchgpu.text import did_you_mean, one_line, without_a_fence
from pytest_batchgpu.workload.answer_schema import read_schema
from pytest_batchgpu.workload.math_scorer import math_scorer
from pytest_batchgpu.workload.multiple_choice import letter_in
from pytest_batchgpu.workload.numbers import (
    extract_number,
    format_number,
    parse_gold,
)
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Score, Scorer, fingerprint
from pytest_batchgpu.workload.user_scorers import imported_scorer, installed_scorer

_VERSIONS = {"numeric": 2, "json": 2}
"""Raised from 1 whenever a built-in scorer would score some output differently."""


def make_scorer(name: str, settings: Settings) -> Scorer:
    """Return a built-in scorer, a ``module:function``, or one that another package adds."""
    if ":" in name:
        return imported_scorer(name)
    options = settings.scoring
    rules = _rules(options)
    if name not in (known := [*rules, "math", *extensions.installed("scorers")]):
        raise InputError(f"There is no scorer {name!r}. {did_you_mean(name, known)}")
    for option, owner in (("pattern", "regex"), ("schema", "json"), ("field", "json")):
        if getattr(options, option) is not None and name != owner:
            raise InputError(f'scoring.{option} is for scorer = "{owner}". Set that, or remove it.')
    if name not in rules:  # A package that has its own "math" keeps it.
        is_installed = name in extensions.installed("scorers")
        return installed_scorer(name, settings) if is_installed else math_scorer()
    read, gold = rules[name]()

    def score(output: str, record: Record) -> Score:
        answer = read(output)
        if record.answer is None:
            return Score(answer, None)
        return Score(answer, answer is not None and answer == gold(record.answer))

    detail = options.pattern or (read_text(Path(options.schema)) if options.schema else "")
    detail += options.field or ""
    version = f"{name} v{_VERSIONS.get(name, 1)} {fingerprint(detail) if detail else ''}".strip()
    if name == "json" and not options.field:
        return Scorer(version, score, gold, fields=_right_fields)
    return Scorer(version, score, gold)


def is_built_in(name: str) -> bool:
    return name == "math" or name in _rules(Scoring())


Reader = Callable[[str], str | None]


def reader_of(name: str | None, options: Scoring) -> Reader | None:
    """Return how a built-in scorer reads an answer. Any other scorer needs a dataset's record."""
    rules = _rules(options)
    return rules[name]()[0] if name in rules else None


def _rules(options: Scoring) -> dict[str, Callable[[], tuple[Reader, Reader]]]:
    """Return what makes each scorer's two readers: of an output, and of a gold answer."""
    return {
        "numeric": lambda: (_number(extract_number), _number(parse_gold)),
        "exact": lambda: (_exact, _exact),
        "regex": lambda: (_regex(options.pattern), _exact),
        "choice": lambda: (letter_in, letter_in),
        "json": lambda: _json_readers(options),
        "lm-eval-strict": lambda: (_lm_eval_strict, _lm_eval_form),
        "lm-eval-flexible": lambda: (_lm_eval_flexible, _lm_eval_form),
    }


def _number(read: Callable[[str], Decimal | None]) -> Reader:
    return lambda text: None if (value := read(text)) is None else format_number(value)


def _exact(output: str) -> str | None:
    return visible_part(output).strip() or None


def _regex(pattern: str | None) -> Reader:
    if not pattern:
        raise InputError('scorer = "regex" needs scoring.pattern. Its first group is the answer.')
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"scoring.pattern is not a regular expression: {error}.") from None

    def read(output: str) -> str | None:
        matches = list(compiled.finditer(visible_part(output)))
        return _exact(matches[-1][min(1, compiled.groups)] or "") if matches else None

    return read


def _canonical_json(text: str) -> str | None:
    try:
        return canonical(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return None


def _right_fields(score: Score, record: Record) -> dict[str, bool] | None:
    def fields(text: str | None) -> dict[str, str]:
        document = msgspec.json.decode(text or "null")
        return dict(leaves(document)) if isinstance(document, dict) else {}

    given = fields(score.answer)
    return {name: given.get(name) == v for name, v in fields(record.answer).items()} or None


def _json_readers(options: Scoring) -> tuple[Reader, Reader]:
    whole = _json(options.schema)
    if not (field := options.field):
        return whole, _canonical_json

    def read(output: str) -> str | None:
        match parse_json(whole(output) or "null"):
            case dict(fields) if field in fields:
                value = fields[field]
                return _as_a_cell(value if isinstance(value, str) else canonical(value))
        return None

    return read, _as_a_cell


def _as_a_cell(text: str) -> str:
    """A spreadsheet writes true as TRUE, and 2.5 as 2.50."""
    is_a_truth = text.strip().lower() in ("true", "false")
    return _canonical_json(text.lower() if is_a_truth else text) or text.strip()


def _json(schema_file: str | None) -> Reader:
    from referencing.exceptions import Unresolvable

    validator = validator_for(read_schema(schema_file) if schema_file else {})

    def read(output: str) -> str | None:
        answer = _canonical_json(without_a_fence(without_a_thought(output).strip()))
        try:
            return answer if answer and validator.is_valid(parse_json(answer)) else None
        except Unresolvable as error:
            raise InputError(
                f"{schema_file} has a $ref that leads nowhere: {one_line(str(error.ref))}."
                " Put that schema under $defs in the same file."
            ) from None

    return read


def _lm_eval_form(answer: str) -> str:
    """lm-eval compares text: without commas, dollar signs, the working or a final full stop."""
    return answer.replace(",", "").replace("$", "").rpartition("#### ")[2].removesuffix(".")


def _lm_eval_strict(output: str) -> str | None:
    found = re.search(r"#### (-?[\d.,]+)", output, re.ASCII)
    return _lm_eval_form(found[1]) if found else None


def _lm_eval_flexible(output: str) -> str | None:
    found = re.findall(r"-?(?:[\d$.,]{2,}|\d)", output, re.ASCII)
    return _lm_eval_form(found[-1]) if found else None
