"""Makes the prompter that the settings describe, for a stage and for ``batchgpu run`` alike."""

import itertools
from collections.abc import Callable, Sequence

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.paths import BUILT_IN_DATASETS
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.workload.answer_schema import read_schema
from pytest_batchgpu.workload.bad_rows import BadRow
from pytest_batchgpu.workload.dataset import FIRST_ROWS, Dataset
from pytest_batchgpu.workload.multiple_choice import letter_in, with_letters_for_gold
from pytest_batchgpu.workload.practice import practice_examples
from pytest_batchgpu.workload.prompts import (
    CHOICE_TEMPLATE,
    GSM8K_TEMPLATE,
    MATH_TEMPLATE,
    OPTIONS_TEMPLATE,
    Prompter,
)
from pytest_batchgpu.workload.record import Record, Roles
from pytest_batchgpu.workload.template import Template

DEFAULT_SHOTS = 3
LETTER_SCORERS = (None, "choice", "exact")
_BUILT_IN_TEMPLATES = (
    "{question}",
    GSM8K_TEMPLATE,
    MATH_TEMPLATE,
    OPTIONS_TEMPLATE,
    CHOICE_TEMPLATE,
)


def make_prompter(settings: Settings, template: str, scored: Sequence[Record] = ()) -> Prompter:
    """No worked example may be among the records that are ``scored``."""
    is_users = template == settings.prompt.template or template not in _BUILT_IN_TEMPLATES
    file = settings.scoring.schema
    return Prompter(
        Template(template, is_users),
        settings.prompt.system,
        _examples(settings, scored),
        settings.prompt.chat,
        settings.max_tokens,
        settings.sampling,
        read_schema(file) if file and settings.scoring.send_schema else None,
        # With window.input, Batch lines get no default temperature or limit, as at night.
        fills_in_requests=not (settings.window and settings.window.input),
    )


def template_of(settings: Settings, roles: Roles, first_gold: Callable[[], str | None]) -> str:
    """Return the template of the settings, or else the one that fits the dataset."""
    if settings.prompt.template:
        return settings.prompt.template
    examples = _examples(settings, ())  # They show the format.
    if roles.options:
        asks_for_a_letter = settings.scorer in LETTER_SCORERS and not examples
        return CHOICE_TEMPLATE if asks_for_a_letter else OPTIONS_TEMPLATE
    if examples or settings.scoring.schema:
        return "{question}"
    if settings.scorer == "math":
        return MATH_TEMPLATE
    return GSM8K_TEMPLATE if "####" in (first_gold() or "") else "{question}"


def is_answered_by_letter(template: str | None, settings: Settings) -> bool:
    """Without a ``template``, that of a multiple-choice file is meant."""
    shows_options = Template(template or OPTIONS_TEMPLATE).shows_options
    return settings.scorer == "choice" or (shows_options and settings.scorer in LETTER_SCORERS)


def first_gold_in(dataset: str, settings: Settings) -> str | None:
    """Return the first gold answer. For a built-in dataset it is only "####", to save a load."""
    if dataset in BUILT_IN_DATASETS:
        return None if settings.data.answer_field == "" else "####"
    # An input may have a column for answers with nothing in it, so its first rows have to do.
    first = itertools.islice(Dataset(dataset, settings), FIRST_ROWS)
    return next((each.answer for each in first if not isinstance(each, BadRow)), None)


def _examples_in(name: str, settings: Settings) -> list[Record]:
    """Leaving a bad example out would change every prompt, so it is refused."""
    examples = []
    for each in Dataset(name, settings):
        if isinstance(each, BadRow):
            raise InputError(str(each))
        examples.append(each)
    if not examples:
        raise InputError(f"prompt.examples, {name}, is empty. Give it at least one record.")
    return examples


def _examples(settings: Settings, scored: Sequence[Record]) -> list[Record]:
    prompt = settings.prompt
    if prompt.examples:
        pool = _examples_in(prompt.examples, settings)
    elif settings.dataset == "practice":
        pool = practice_examples()
    elif prompt.shots:
        raise InputError("prompt.shots needs prompt.examples: name a file of worked examples.")
    else:
        return []
    shots = min(DEFAULT_SHOTS, len(pool)) if prompt.shots is None else prompt.shots
    if shots > len(pool):
        raise InputError(f"prompt.shots is {shots}, but there are {len(pool)} examples. Lower it.")
    questions = {" ".join(record.question.lower().split()): record for record in scored}
    for example in pool[:shots]:
        if example.answer is None:
            raise InputError(f"{example.where}: a worked example needs an answer. Add one.")
        if twin := questions.get(" ".join(example.question.lower().split())):
            raise InputError(
                f"{example.where}: this worked example is also scored, at {twin.where}."
                " Take examples from other questions, such as the training split."
            )
    has_letters = all(letter_in(str(example.answer)) for example in pool[:shots])
    if (
        not has_letters
        and pool[0].roles.options
        and is_answered_by_letter(prompt.template, settings)
    ):
        pool = with_letters_for_gold([each for each in pool if each.answer is not None])
    return pool[:shots]
