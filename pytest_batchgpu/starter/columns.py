"""Proposes, from a file's first rows, which columns are for what and how to score the answers."""

import re
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.row import Row, as_id, is_blank
from pytest_batchgpu.night.columns import ADDED
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.answer_schema import read_schema
from pytest_batchgpu.workload.dataset import ANSWER_FIELDS, ID_FIELDS, PROMPT_FIELDS
from pytest_batchgpu.workload.multiple_choice import option_columns
from pytest_batchgpu.workload.numbers import parse_gold
from pytest_batchgpu.workload.template import Template, text_in_cell

_LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|key|no|nr|number|idx|index)\.?$)|[a-z]I[Dd]$")
_LIKE_GOLD = re.compile(
    r"(?i)(correct|gold|true|right)?[ _-]?"
    r"(answer|label|class|category|sentiment|intent|option|cop)?([ _-]?(key|idx|index|name|text))?"
)
_MOST_LABELS = 30
_PROSE_WORDS = 3


class Guess(NamedTuple):
    value: object
    why: str


Guesses = dict[str, Guess]
"""By the setting's dotted name."""


class FirstRows:
    """A file's first rows, by column."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.first = rows[0]
        self.header = Row("", {name: None for row in rows for name in row.fields})
        self.cells = {name: [row.fields.get(name) for row in rows] for name in self.header.fields}
        self.options = option_columns(self.first)

    def texts(self, name: str) -> list[str]:
        """Return a column's cells that are filled in. Binary ones, such as images, are not."""
        filled = (cell for cell in self.cells[name] if not is_blank(cell))
        return [text_in_cell(cell, "").strip() for cell in filled if not isinstance(cell, bytes)]

    def is_an_id(self, name: str) -> bool:
        ids = {as_id(cell) for cell in self.cells[name]} - {None}
        return len(ids) == len(self.cells[name])

    def words_in(self, name: str) -> float:
        """Return a cell's mean length in words, or in fives of letters for unspaced scripts."""
        lengths = [
            len(text.split()) if text.isascii() else len(text) / 5 for text in self.texts(name)
        ]
        return statistics.fmean(lengths or [0])

    def labels_in(self, name: str) -> list[str]:
        """Return a column's values, if it has a few that come again and again."""
        texts = self.texts(name)
        labels = sorted(set(texts))
        are_few = 1 < len(labels) <= min(_MOST_LABELS, len(texts) / 2)
        return labels if are_few and self.words_in(name) <= _PROSE_WORDS else []


def propose(table: FirstRows, given: Settings, *, with_gold: bool = True) -> Guesses:
    """Return settings for the table. Those that the user gave take precedence afterwards."""
    if isinstance(table.first.nested("body"), dict) and not given.data.prompt_field:
        return {}
    schema = read_schema(given.scoring.schema) if given.scoring.schema else None
    properties = schema.get("properties", {}) if isinstance(schema, dict) else {}
    found = _id(table)
    gold, labels = _gold(table, given, properties) if with_gold else ({}, [])
    if not gold and table.header.name_of(ANSWER_FIELDS):
        gold = {"data.answer_field": Guess("", "no scorer can judge answers by that column")}
    found |= gold
    taken = {str(each.value) for name, each in found.items() if name.startswith("data.")}
    found |= _prompt(table, given, taken, _instruction(properties, labels))
    if table.header.name_of([*ADDED, *properties]):
        why = "keeps the added columns apart from the input's"
        found["output_prefix"] = Guess("model_", why)
    return found


def _id(table: FirstRows) -> Guesses:
    usual = table.header.name_of(ID_FIELDS)
    for name in [*filter(None, [usual]), *filter(_LIKE_AN_ID.search, table.cells)]:
        if table.is_an_id(name):
            return {"data.id_field": Guess(name, "a row keeps its answer when the file changes")}
    return {"data.id_field": Guess("", f"{usual} repeats or has gaps")} if usual else {}


def _gold(
    table: FirstRows, given: Settings, properties: dict[str, Any]
) -> tuple[Guesses, list[str]]:
    """Return the settings for the first column that can be scored, and any labels that it has."""
    template = given.prompt.template
    shown = {table.header.name_of([name]) for name in Template(template or "").own_names}
    usual = given.data.answer_field or table.header.name_of(ANSWER_FIELDS)
    # Labels usually come last. A prompt that lists a column's labels shows that it means those.
    others = []
    if not (given.scorer or table.options):
        candidates = list(table.cells) if template else list(table.cells)[-1:]
        others = [name for name in candidates if table.labels_in(name)]
    names = [usual, *properties, *filter(_LIKE_GOLD.fullmatch, table.cells), *others]
    for name in names[:1] if given.data.answer_field is not None else names:
        column = table.header.name_of([name]) if name else None
        if column is None or column in shown or not (texts := table.texts(column)):
            continue
        found = {"data.answer_field": Guess(column, "the right answers; the model never sees it")}
        labels = table.labels_in(column)
        if all(text.startswith("{") for text in texts):
            return found | {"scorer": Guess("json", "every field has to match")}, []
        if given.scoring.schema:
            if name in properties and _is_a_label(properties[name]):
                return found | {"scoring.field": Guess(name, "the field that is scored")}, []
        elif given.scorer or table.options:
            return found, []
        elif all(parse_gold(text) is not None for text in texts):
            if name == usual:
                return found, []
        elif labels and (not template or all(label in template for label in labels)):
            _refuse_two_spellings(labels, column)
            either = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
            found["scorer"] = Guess("regex", "an answer is the last label that it names")
            found["scoring.pattern"] = Guess(rf"(?<!\w)({either})(?!\w)", "")
            return found, labels
    return {}, []


def _refuse_two_spellings(labels: Sequence[str], column: str) -> None:
    first: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().strip(".")
        if first.setdefault(plain, label) != label:
            raise InputError(
                f"The column {column} has both {first[plain]!r} and {label!r}. Spell them one way."
            )


def _is_a_label(field: object) -> bool:
    return isinstance(field, dict) and ("enum" in field or field.get("type") == "boolean")


def _prompt(table: FirstRows, given: Settings, taken: set[str], instruction: str) -> Guesses:
    if Template(given.prompt.template or "").own_names:
        return {}
    found = {}
    text = "{question}"
    if not (given.data.prompt_field or table.header.name_of(PROMPT_FIELDS)):
        free = [name for name in table.cells if name not in {*taken, *table.options}]
        longest = max(free or table.cells, key=table.words_in)
        prose = [name for name in free if table.words_in(name) > _PROSE_WORDS]
        found["data.prompt_field"] = Guess(longest, "the column with the most text")
        if len(prose) > 1 and not table.options:
            text = "\n".join(f"{name}: {{{name}}}" for name in prose)
    is_a_chat = isinstance(table.first.get(*PROMPT_FIELDS), list)
    if table.options:
        text += "\n\n{lettered_options}"
    if not is_a_chat and (instruction or not (table.options or text == "{question}")):
        found["prompt.template"] = Guess(f"{text}\n\n{instruction}".strip(), "")
    return found


def _instruction(properties: dict[str, Any], labels: Sequence[str]) -> str:
    """A server holds the answer to the schema, and does not show the schema to the model."""
    lines = []
    if labels:
        lines = [f"Answer with only one of these labels: {', '.join(labels)}."]
    elif properties:
        lines = ["Answer with a JSON object that has these fields:"]
        lines += [f"- {name}{_described(field)}" for name, field in properties.items()]
    return "\n".join(lines).replace("{", "(").replace("}", ")")


def _described(field: object) -> str:
    match field:
        case {"enum": list(values)}:
            return f": one of {', '.join(map(str, values))}"
        case {"description": str(text)} | {"type": str(text)}:
            return f": {text}"
    return ""
