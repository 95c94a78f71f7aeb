"""Multiple-choice questions: where a row has its options, and which of them an answer names."""

import contextlib
import re
import string
from collections.abc import Sequence

from msgspec import structs

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.nested import parse_json
from pytest_batchgpu.files.row import Row, is_blank
from pytest_batchgpu.routes.thoughts import visible_part
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.bad_rows import RowError
from pytest_batchgpu.workload.record import Record

LETTERS = string.ascii_uppercase
_LISTS = ("choices", "options", "endings")
_ONE_OPTION = re.compile(r"(?i)((?:option|choice|answer|ending|op)[ _-]?)?([a-z]|\d)")
_ITS_OWN_LETTER = r"\(?{}[).:]\s*"
_MARKED = re.compile(
    r"(?i:answer|option|choice)(?i:\s+is|\W*:)[^\w\n]*(?i:option\s+)?(?!I [a-z])([A-Z])(?![\w'])"
    r"|\\boxed\{(?:\\text\{)?\(?([A-Z])\b"
)
_FIRST = re.compile(r"[\s*(\[\"']*(?:Option )?([A-Z])(?:[.):\]*\"']|\s*$|[ \t]*\n)(?!\w\.)")


def option_columns(row: Row) -> tuple[str, ...]:
    """Return the column that lists a row's options, or the columns that hold one each."""
    if (name := row.name_of(_LISTS)) and len(_listed(row.fields[name])) > 1:
        return (name,)
    by_stem: dict[str, dict[str, str]] = {}
    for name in row.fields:
        if found := _ONE_OPTION.fullmatch(name.strip()):
            by_stem.setdefault((found[1] or "").lower(), {})[found[2].upper()] = name
    for stem, names in by_stem.items():
        marks = "".join(sorted(names))
        runs = (LETTERS, string.digits, string.digits[1:]) if stem else (LETTERS,)
        # Columns named a and b are more often the terms of a sum.
        fewest = 2 if stem or all(map(str.isupper, names.values())) else 4
        if len(marks) >= fewest and any(run.startswith(marks) for run in runs):
            return tuple(names[mark] for mark in marks)
    return ()


def options_of(record: Record) -> dict[str, str]:
    """Return a record's options, by their letters."""
    cells = [record.row.get(name) for name in record.roles.options]
    texts = _listed(cells[0]) if len(cells) == 1 else cells
    options = {
        letter: re.sub(f"^{_ITS_OWN_LETTER.format(letter)}(?=\\S)", "", str(text))
        for letter, text in zip(LETTERS, texts, strict=False)
        if not is_blank(text)
    }
    if len(options) < 2 or len(texts) > len(LETTERS):
        raise RowError(record.where, f"a question needs 2 to {len(LETTERS)} options. Correct them.")
    return options


def lettered(record: Record) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in options_of(record).items())


def letter_in(output: str) -> str | None:
    """Return the letter that an answer marks as its choice, or else the one that it starts with."""
    text = visible_part(output)
    if marked := _MARKED.findall(text):
        return "".join(marked[-1])
    first = _FIRST.match(text)
    return first[1] if first else None


def with_letters_for_gold(records: Sequence[Record]) -> list[Record]:
    """Gold answers may be letters, the options' texts, or their numbers from 0 or from 1.

    One reading has to fit every record, and any other that does has to agree with it.
    """
    readings: dict[str, list[str]] = {"letters": [], "texts": [], "from 0": [], "from 1": []}
    for record in records:
        options = options_of(record)
        gold = str(record.answer).strip()
        number = gold.removesuffix(".0")  # As pandas saves a column with gaps.
        own_labels = _labels_of(record) or {letter: letter for letter in options}
        letters = {
            "letters": own_labels.get(gold.strip("().").upper()),
            "texts": {text.strip(): letter for letter, text in options.items()}.get(gold),
            "from 0": {str(LETTERS.index(letter)): letter for letter in options}.get(number),
            "from 1": {str(LETTERS.index(letter) + 1): letter for letter in options}.get(number),
        }
        readings = {name: found for name, found in readings.items() if letters[name]}
        if not readings:
            raise InputError(
                f"{record.where}: the answer {one_line(gold, 60)!r} names no option in the way that"
                " the rows before it do. Write every answer as a letter."
            )
        for name, found in readings.items():
            found.append(str(letters[name]))
    first, *others = readings.values()
    if "letters" not in readings and any(other != first for other in others):
        raise InputError(
            f"{records[0].where}: the answers could be read in several ways"
            f" ({', '.join(readings)}). Write every answer as a letter."
        )
    return [structs.replace(each, answer=gold) for each, gold in zip(records, first, strict=True)]


def _listed(cell: object) -> list[object]:
    match _parsed(cell):
        case {"text": list(texts)} | list(texts):
            return [each.get("text") if isinstance(each, dict) else each for each in texts]
        case dict(by_letter) if LETTERS.startswith("".join(sorted(by_letter)).upper()):
            return [by_letter[letter] for letter in sorted(by_letter)]
    return []


def _labels_of(record: Record) -> dict[str, str]:
    """ARC labels some of its options with numbers."""
    match _parsed(record.row.get(record.roles.options[0])):
        case {"label": list(labels)}:
            return {
                str(each).upper(): letter for each, letter in zip(labels, LETTERS, strict=False)
            }
    return {}


def _parsed(cell: object) -> object:
    """A table holds a list as JSON."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return parse_json(cell)
    return cell
